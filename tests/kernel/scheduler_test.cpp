#include <unistd.h>

#include <array>
#include <cfenv>
#include <memory>
#include <numeric>
#include <thread>

#include <lockstep/detail/backend.hpp>

#include "kernel/envs.hpp"
#include "scheduler/service_delay.hpp"
#include "scheduler/throttle.hpp"

namespace lockstep::test {
namespace {

ON_EACH_BACKEND(Order);

TEST_P(Order, AChainRunsAsSubmitted) {
  const Buffer x = holding(env, {1});
  int expected = 1;
  for (int i = 0; i < 3000; ++i) {
    env.submit("step", updates<int>(x),
               [i](auto value) { value[0] = (value[0] * 31 + i) % 1000003; });
    expected = (expected * 31 + i) % 1000003;
  }
  EXPECT_EQ(numbers_in(x), Numbers{expected});
}

TEST_P(Order, ReadersOfOneBufferRunTogether) {
  const Buffer x = holding(env, {1});
  std::atomic<int> inside = 0;
  for (int i = 0; i < 2; ++i) {
    env.submit("meet", reads(x), [&](auto) {
      ++inside;
      EXPECT_TRUE(eventually([&] { return inside == 2; }));
    });
  }
  env.wait();
  EXPECT_EQ(inside, 2);
}

TEST_P(Order, AWriterWaitsForEarlierReaders) {
  const Buffer x = holding(env, {1});
  const Buffer y = holding(env, {0});
  Gate gate;
  gate.block(y);
  env.copy(y, x);
  env.write(x, std::as_bytes(std::span<const int>(Numbers{2})));
  gate.open();
  EXPECT_EQ(numbers_in(y), Numbers{1});
  EXPECT_EQ(numbers_in(x), Numbers{2});
}

TEST_P(Order, WaitingForABufferWaitsForNoOther) {
  const Buffer slow = holding(env, {1});
  Gate gate;
  gate.block(slow);
  EXPECT_EQ(numbers_in(holding(env, {7})), Numbers{7});
  gate.open();
  env.wait();
}

TEST_P(Order, AWaitEndsWhileAnotherThreadKeepsWriting) {
  const Buffer x = holding(env, {0});
  const std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) env.submit("count", updates<int>(x), [](auto n) { ++n[0]; });
  });
  for (int i = 0; i < 20; ++i) {
    bool has_run = false;
    env.submit("own", updates<int>(x), [&](auto) { has_run = true; });
    env.wait(x);
    ASSERT_TRUE(has_run);
  }
}

TEST(Wait, IsForTheWriterAtItsStartAndNoLaterOne) {
  const Env env({.backend = "cpu", .threads = 2});
  const Buffer x = holding(env, {0});
  std::atomic<bool> is_overwritten = false;
  std::atomic<bool> is_waiting = false;
  std::atomic<bool> has_waited = false;
  env.submit("first", updates(x), [&](auto) {
    EXPECT_TRUE(eventually([&] { return is_overwritten.load(); }));
    throw std::runtime_error("no luck");
  });
  const std::jthread other([&] {
    // A sleeping main thread is in the wait below.
    EXPECT_TRUE(eventually([&] {
      return is_waiting && read_file("/proc/self/stat").find(") S ") != std::string::npos;
    }));
    env.submit("second", writes(x),
               [&](auto) { EXPECT_TRUE(eventually([&] { return has_waited.load(); })); });
    is_overwritten = true;
  });
  is_waiting = true;
  EXPECT_THROW(env.wait(x), InstructionError);
  has_waited = true;
  env.wait(x);
}

TEST_P(Order, OverlappingUsesOfOneInstructionShareTheirBytes) {
  const Buffer x = holding(env, {1, 2, 3});
  env.submit("overlap", updates<int>(x.slice(0, 8)), reads<int>(x.slice(4, 8)),
             [](auto front, auto back) {
               front[1] = 20;
               front[0] = back[0] + back[1];
             });
  EXPECT_EQ(numbers_in(x), (Numbers{23, 20, 3}));
}

TEST_P(Order, AFunctionMayBeLargeOrMoveOnly) {
  const Buffer x = holding(env, {0, 0});
  std::array<int, 1000> large{};
  large.back() = 5;
  auto witness = std::make_shared<int>(6);
  env.submit("large", updates<int>(x), [large, witness](auto to) { to[0] = large.back(); });
  env.submit("unique", updates<int>(x),
             [owned = std::make_unique<int>(6)](auto to) { to[1] = *owned; });
  EXPECT_EQ(numbers_in(x), (Numbers{5, 6}));
  EXPECT_EQ(witness.use_count(), 1);
}

TEST_P(Order, SubmittingOrWaitingInsideAnInstructionIsAnError) {
  const Buffer x = holding(env, {0});
  env.submit("nested", [&] { env.submit("inner", [] {}); });
  EXPECT_ERROR(env.wait(), invalid_argument, "nested", "cannot submit inside an instruction");
  env.submit("impatient", [&] { env.wait(x); });
  EXPECT_ERROR(env.wait(), invalid_argument, "impatient", "cannot wait inside an instruction");
}

TEST(Threads, WithOneWorkCompletesWhileItsSubmitterIsBlockedOnAPipe) {
  const Env env(on("cpu", 1));
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const Buffer x = holding(env, {0});
  for (int round = 1; round <= 100; ++round) {
    env.submit("count", updates<int>(x), [](auto value) { ++value[0]; });
    // Every other time, the submitter has just been helping.
    if (round % 2 == 0) env.wait();
    env.submit("tell", reads<int>(x),
               [&](auto value) { EXPECT_EQ(write(ends[1], value.data(), sizeof(int)), 4); });
    int told = 0;
    ASSERT_EQ(read(ends[0], &told, sizeof(told)), 4);
    ASSERT_EQ(told, round);
  }
  env.wait();
  for (const int end : ends) close(end);
}

TEST(ServiceDelay, GrowsWhileWaitsKeepComingButEveryOtherOneCanSeeAPause) {
  using detail::ServiceDelay;
  ServiceDelay delay;
  const auto next_two = [&] { return std::array{delay.next(), delay.next()}; };
  for (int look = 0; look < 100; ++look) EXPECT_EQ(next_two()[0], ServiceDelay::kShortest);
  EXPECT_EQ(next_two()[1], ServiceDelay::kLongest);
  delay.reset();
  EXPECT_THAT(next_two(), testing::Each(ServiceDelay::kShortest));
}

TEST(Throttle, GrowsOverManySmallBurstsAndEndsWithRealWork) {
  using std::chrono::nanoseconds;
  detail::Throttle throttle;
  const auto away_after = [&](int burstes, int pieces, int nanoseconds_each) {
    nanoseconds away{};
    for (const detail::Clock::time_point start; burstes > 0; --burstes) {
      throttle.begin(start);
      throttle.count(pieces);
      away = throttle.end(start + nanoseconds(pieces * nanoseconds_each));
    }
    return away.count();
  };
  EXPECT_EQ(away_after(8, 1, 500), 0);
  EXPECT_EQ(away_after(1000, 1, 500), 96000);
  EXPECT_EQ(away_after(1, 1, 5000), 0);
  EXPECT_EQ(away_after(1000, 64, 100), 96000);
  EXPECT_EQ(away_after(1000, 64, 350), 0);
}

TEST(Threads, ExactlyThatManyComputeAtOnce) {
  for (const int threads : {1, 2, 5}) {
    const Env env(on("cpu", threads));
    std::atomic<int> inside = 0;
    std::atomic<bool> was_full = false;
    const auto submit_and_help = [&] {
      for (int i = 0; i < 300; ++i) {
        env.submit("count", [&] {
          const int now = ++inside;
          EXPECT_LE(now, threads);
          if (now == threads) was_full = true;
          EXPECT_TRUE(eventually([&] { return was_full.load(); }));
          std::this_thread::yield();
          --inside;
        });
        if (i % 50 == 49) env.wait();
      }
    };
    const std::jthread other(submit_and_help);
    submit_and_help();
  }
}

TEST(Threads, WorkThatNobodyAwaitsIsNotStarvedByWaitsForOtherWork) {
  const Env env(on("cpu", 1));
  const Buffer x = holding(env, {0});
  std::atomic<bool> ran = false;
  env.submit("aside", [&] { ran = true; });
  while (!ran) {
    env.submit("busy", updates(x), [](auto) {});
    env.wait(x);
  }
  EXPECT_TRUE(ran);
}

// How many instructions a thread gets to submit behind one that does not end.
int submitted_behind_a_gate(const Env& env, int attempts, int expected,
                            const std::function<void(const Buffer&)>& submit) {
  const Buffer x = holding(env, {0});
  Gate gate;
  gate.block(x);
  std::atomic<int> submitted = 0;
  std::jthread submitter([&] {
    for (; submitted < attempts; ++submitted) submit(x);
  });
  EXPECT_TRUE(eventually([&] { return submitted >= expected; }));
  std::this_thread::sleep_for(std::chrono::milliseconds(50));  // Time to overshoot, if it can.
  const int reached = submitted;
  gate.open();
  submitter.join();
  env.wait();
  return reached;
}

TEST(Window, IsBoundedInCount) {
  const Env env(on("cpu"));
  const auto submit = [&](const Buffer& x) { env.submit("next", updates(x), [](auto) {}); };
  EXPECT_EQ(submitted_behind_a_gate(env, 5000, 1023, submit), 1023);
}

TEST(Window, IsBoundedInBytes) {
  Options options = on("cpu");
  options.window_bytes = 10 << 20;
  const Env env(options);
  const auto submit = [&](const Buffer& x) {
    env.submit("next", updates(x), writes(env.allocate(1 << 20)), [](auto, auto) {});
  };
  EXPECT_EQ(submitted_behind_a_gate(env, 100, 11, submit), 11);
}

TEST(Window, ASlowInstructionHoldsUpNoUnrelatedOnes) {
  const Env env(on("cpu"));
  Gate gate;
  gate.block(holding(env, {0}));
  const Buffer x = holding(env, {0});
  for (int i = 0; i < 5000; ++i)
    env.submit("count", updates<int>(x), [](auto value) { ++value[0]; });
  EXPECT_EQ(numbers_in(x), Numbers{5000});
  gate.open();
  env.wait();
}

TEST(Interruption, EndsEachKindOfWaitAndLeavesTheWorkWhole) {
  for (const char* backend : {"cpu", "deferred"}) {
    const Env env(on(backend));
    const Buffer x = holding(env, {0});
    Gate gate;
    gate.block(x);
    int submitted = 0;
    const auto fill_window = [&] {
      for (;; ++submitted) env.copy(env.allocate(sizeof(int)), x);
    };
    detail::set_interruption([] { throw Error(ErrorCode::stopped, "interrupted"); });
    EXPECT_ERROR(env.wait(x), stopped, "interrupted");
    EXPECT_ERROR(numbers_in(x), stopped, "interrupted");
    EXPECT_ERROR(env.wait(), stopped, "interrupted");
    EXPECT_ERROR(fill_window(), stopped, "interrupted");
    detail::set_interruption(nullptr);
    EXPECT_GT(submitted, 1000);
    gate.open();
    env.submit("count", updates<int>(x), [](auto value) { value[0] = 7; });
    EXPECT_EQ(numbers_in(x), Numbers{7});
    env.wait();
  }
}

TEST(Threads, TheFloatingPointModeOfTheUserReachesNoInstruction) {
  std::fesetround(FE_UPWARD);
  Env env(on("cpu"));
  const auto check = [] { EXPECT_EQ(std::fegetround(), FE_TONEAREST); };
  for (int i = 0; i < 100; ++i) env.submit("check", check);
  env.close();
  env.submit("check", check);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

TEST(Threads, TheFloatingPointModeOfAnInstructionReachesNeitherTheNextNorTheUser) {
  Env env(on("cpu"));
  for (int i = 0; i < 100; ++i) {
    env.submit("change", [] {
      EXPECT_EQ(std::fegetround(), FE_TONEAREST);
      std::fesetround(FE_UPWARD);
    });
  }
  env.close();  // From now on, this very thread computes.
  env.submit("change", [] { std::fesetround(FE_UPWARD); });
  EXPECT_EQ(std::fegetround(), FE_TONEAREST);
}

}  // namespace
}  // namespace lockstep::test
