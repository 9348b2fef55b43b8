#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/ranks.hpp"
#include "support/surroundings.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

TEST(Waiting, ABarrierHoldsEveryRankBack) {
  const TemporaryFolder folder;
  const auto rank = [] {
    const Env env;
    const Communicator world = join(env);
    const std::string place = std::getenv("PLACE");
    write_file(place + std::to_string(world.rank()), "here");
    world.barrier();
    for (int peer = 0; peer < 4; ++peer) EXPECT_EQ(read_file(place + std::to_string(peer)), "here");
  };
  EXPECT_STATUS(on_ranks(4, rank, {{"PLACE", folder / "rank"}}), 0);
}

TEST(Waiting, ACollectiveMovesOnWhileItsSubmitterIsAway) {
  const TemporaryFolder folder;
  const auto rank = [] {
    const Env env({.threads = 1});
    const Communicator world = join(env);
    const Tensor x = ones(env, {300'000});
    world.all_reduce(x);
    if (world.rank() == 1) write_file(std::getenv("FLAG"), std::to_string(sum(x).item()));
    EXPECT_TRUE(eventually([] { return read_file(std::getenv("FLAG")).starts_with("600000"); }));
  };
  EXPECT_STATUS(on_ranks(2, rank, {{"FLAG", folder / "done"}}), 0);
}

TEST(Waiting, ACollectiveMovesOnWhileItsSubmitterRunsALongInstruction) {
  const TemporaryFolder folder;
  const auto rank = [] {
    const Env env({.threads = 1});
    const Communicator world = join(env);
    const std::string flag = std::getenv("FLAG");
    const Tensor x = ones(env, {300'000});
    x.wait();
    if (world.rank() == 0) EXPECT_TRUE(eventually([&] { return read_file(flag) == "busy"; }));
    world.all_reduce(x);
    if (world.rank() == 0) return x.wait(), write_file(flag, "done");
    env.submit("long", [&] {
      write_file(flag, "busy");
      EXPECT_TRUE(eventually([&] { return read_file(flag) == "done"; }));
    });
    env.wait();
  };
  EXPECT_STATUS(on_ranks(2, rank, {{"FLAG", folder / "flag"}}), 0);
}

// The process of rank 0.
pid_t first_process(const Communicator& world) {
  const Tensor id = tensor(world.runtime(), std::array{getpid()});
  world.broadcast(id);
  return id.item<pid_t>();
}

// Whether all its threads are seen asleep many times in a row.
bool falls_asleep(pid_t process) {
  int streak = 0;
  return eventually([&] {
    ++streak;
    for (const auto& thread :
         std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/task")) {
      if (read_file(thread.path() / "stat").find(") R ") != std::string::npos) streak = 0;
    }
    return streak == 10;
  });
}

TEST(Waiting, ARankSleepsUntilItsPeerComes) {
  const auto rank = [] {
    const Env env;
    const Communicator world = join(env);
    const pid_t first = first_process(world);
    if (world.rank() == 1) EXPECT_TRUE(falls_asleep(first));
    world.barrier();
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

TEST(Waiting, TheTimeThatARankIsStoppedDoesNotCountAgainstItsPeers) {
  const auto rank = [] {
    const Env env({.timeout = 3});
    const Communicator world = join(env);
    const pid_t first = first_process(world);
    if (world.rank() == 1) {
      EXPECT_TRUE(falls_asleep(first));
      kill(first, SIGSTOP);
      std::this_thread::sleep_for(env.settings().timeout);
      kill(first, SIGCONT);
      EXPECT_TRUE(falls_asleep(first));
    }
    world.barrier();
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

}  // namespace
}  // namespace lockstep::test
