#include <cstdio>
#include <optional>
#include <stdexcept>
#include <thread>

#include "kernel/envs.hpp"
#include "support/ranks.hpp"

namespace lockstep::test {
namespace {

using testing::ElementsAre;

ON_EACH_BACKEND(LifeCycle);

void record_events(const Env& env, std::vector<std::string_view>& seen) {
  for (const std::string_view event : {kEnvClosing, kEnvStopped, kEnvAborted}) {
    env.events()[event].listen(
        {"record", [&seen, event](const std::any&) { seen.push_back(event); }});
  }
}

void count_up(const Buffer& x, int times) {
  for (int i = 0; i < times; ++i)
    x.runtime().submit("count", updates<int>(x), [](auto value) { ++value[0]; });
}

TEST_P(LifeCycle, TheDestructorFinishesTheWorkAndBuffersOutliveIt) {
  std::vector<std::string_view> seen;
  Buffer x;
  {
    const Env inner(on(GetParam()));
    record_events(inner, seen);
    x = holding(inner, {0});
    count_up(x, 500);
  }
  EXPECT_THAT(seen, ElementsAre(kEnvStopped));
  EXPECT_EQ(x.runtime().phase(), Phase::closed);
  EXPECT_EQ(numbers_in(x), Numbers{500});
}

TEST_P(LifeCycle, OnlyTheFirstShutdownCounts) {
  std::vector<std::string_view> seen;
  record_events(env, seen);
  env.close();
  env.abort();
  env.close();
  EXPECT_THAT(seen, ElementsAre(kEnvClosing, kEnvStopped));
  EXPECT_EQ(env.phase(), Phase::closed);
}

TEST_P(LifeCycle, AListenerMayShutItDown) {
  for (const std::string_view event :
       {std::string_view("own"), kEnvClosing, kEnvStopped, kEnvAborted}) {
    for (const bool aborts : {false, true}) {
      Env inner(on(GetParam()));
      const Buffer x = holding(inner, {4});
      int calls = 0;
      inner.events()[event].listen({"", [&](const std::any&) {
                                      ++calls;
                                      aborts ? inner.abort() : inner.close();
                                    }});
      inner.events()["own"].emit();
      event == kEnvAborted ? inner.abort() : inner.close();
      EXPECT_EQ(calls, 1);
      EXPECT_GE(inner.phase(), Phase::closed);
    }
  }
}

TEST_P(LifeCycle, AHostFunctionMayAbortItButNotCloseIt) {
  const Buffer x = holding(env, {4});
  env.submit("closer", updates<int>(x), [&](auto) { env.close(); });
  EXPECT_ERROR(env.wait(x), invalid_argument, "inside an instruction");
  env.submit("aborter", writes<int>(x), [&](auto) { env.abort(); });
  EXPECT_TRUE(eventually([&] { return env.phase() == Phase::aborted; }));
}

TEST_P(LifeCycle, ItMayBeDestroyedWhileAHostFunctionAbortsIt) {
  auto inner = std::make_unique<Env>(on(GetParam()));
  std::atomic<bool> is_gone = false;
  std::atomic<bool> has_returned = false;
  inner->events()[kEnvAborted].listen(
      {"", [&](const std::any&) { EXPECT_TRUE(eventually([&] { return is_gone.load(); })); }});
  inner->submit("aborter", [&has_returned, own = inner.get()] {
    own->abort();
    has_returned = true;
  });
  EXPECT_TRUE(eventually([&] { return inner->phase() == Phase::aborted; }));
  inner.reset();
  is_gone = true;
  EXPECT_TRUE(eventually([&] { return has_returned.load(); }));
}

TEST_P(LifeCycle, AfterwardsAnInstructionRunsAtOnceOnItsSubmitter) {
  const Buffer x = holding(env, {4});
  env.close();
  std::thread::id ran_on;
  env.submit("late", updates<int>(x), [&](auto value) {
    ran_on = std::this_thread::get_id();
    ++value[0];
  });
  EXPECT_EQ(ran_on, std::this_thread::get_id());
  EXPECT_EQ(numbers_in(x), Numbers{5});
}

TEST_P(LifeCycle, ClosingWhileAnotherThreadSubmitsLosesNothing) {
  for (int round = 0; round < 20; ++round) {
    Env inner(on(GetParam()));
    const Buffer x = holding(inner, {0});
    std::jthread submitter([&] { count_up(x, 200); });
    std::this_thread::sleep_for(std::chrono::microseconds(20 * round));
    inner.close();
    submitter.join();
    ASSERT_EQ(numbers_in(x), Numbers{200});
  }
}

TEST_P(LifeCycle, EnvsCanFollowEachOtherAndLeaveNoThreadBehind) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto before = threads();
  for (int i = 0; i < 100; ++i) {
    const Env next(on(GetParam(), 1 + i % 3));
    const Buffer x = holding(next, {i});
    count_up(x, 3);
    ASSERT_EQ(numbers_in(x), Numbers{i + 3});
  }
  EXPECT_LE(threads(), before + 16);  // oneTBB keeps a pool.
}

TEST(Abort, UnwindingDropsPendingWorkButDestructorsCanStillCompute) {
  std::vector<std::string_view> seen;
  Gate gate;
  Buffer x;
  try {
    const Env env(on("cpu"));
    record_events(env, seen);
    env.events()[kEnvAborted].listen({"open", [&](const std::any&) { gate.open(); }});
    x = holding(env, {0});
    gate.block(x);
    env.submit("dropped", updates(x), [](auto) { ADD_FAILURE(); });
    throw std::runtime_error("unwind");
  } catch (const std::runtime_error&) {
    EXPECT_THAT(seen, ElementsAre(kEnvAborted));
  }
  EXPECT_EQ(x.runtime().phase(), Phase::aborted);
  EXPECT_ERROR(numbers_in(x), aborted, "the Env was aborted");
  EXPECT_EQ(numbers_in(holding(x.runtime(), {9})), Numbers{9});
}

TEST(Abort, EndsTheWaitOfAnotherThread) {
  Env env(on("cpu"));
  Gate gate;
  const Buffer x = holding(env, {0});
  gate.block(x);
  count_up(x, 10);
  env.events()[kEnvAborted].listen({"open", [&](const std::any&) { gate.open(); }});
  const std::jthread waiter([&] { EXPECT_ERROR(env.wait(x), aborted, "aborted"); });
  env.abort();
}

TEST(Exit, StaticObjectsMayEndInAnyOrder) {
  const Outcome outcome = in_new_process([] {
    static struct Latecomer {
      Buffer buffer;

      ~Latecomer() {  // NOLINT(bugprone-exception-escape): that would fail the test, as it should.
        count_up(buffer, 1);
        std::printf("counted to %d\n", numbers_in(buffer)[0]);
      }
    } latecomer;
    static const Env kEnv(on("cpu"));
    latecomer.buffer = holding(kEnv, {0});
    count_up(latecomer.buffer, 1000);
  });
  EXPECT_STATUS(outcome, 0);
  EXPECT_TRUE(has_all(outcome.out, {"counted to 1001"}));
}

TEST(Exit, FromInsideAnInstructionKeepsItsStatus) {
  const Outcome outcome = in_new_process([] {
    static const Env kEnv(on("cpu"));
    kEnv.submit("quit", [] { std::exit(7); });
    while (true) pause();
  });
  EXPECT_STATUS(outcome, 7);
}

TEST(Exit, WithALiveEnvAndPendingWorkKeepsItsStatus) {
  const Outcome outcome = in_new_process([] {
    const Env env(on("cpu"));
    count_up(holding(env, {0}), 1000);
    std::exit(5);
  });
  EXPECT_STATUS(outcome, 5);
}

}  // namespace
}  // namespace lockstep::test
