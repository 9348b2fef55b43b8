// Runs a kernel's threads as fibers. A thread runs alone until it meets a barrier or a shuffle, so
// code that lacks one goes wrong on every run. Launches differ in which end they start from.
#include <boost/context/fiber.hpp>

#include <array>
#include <deque>

#include "simulator.hpp"
#include "simulator/device_code.hpp"

namespace sim {

constinit thread_local Position position{};

namespace {

namespace context = boost::context;

struct Barrier {
  unsigned arrived = 0;
  unsigned round = 0;
};

class Block {
 public:
  void run(const Launch& launch, bool backwards) {
    launch_ = &launch;
    backwards_ = backwards;
    started_ = 0;
    std::size_t used = 0;
    while (started_ < launch.threads) {
      if (used == runners_.size()) add_runner();
      resume(runners_[used++]);
    }
    for (bool waiting = true; waiting;) {
      bool moved = waiting = false;
      for (std::size_t i = 0; i < used; ++i) {
        Runner& runner = runners_[i];
        if (runner.barrier == nullptr) continue;
        waiting = true;
        if (runner.barrier->round == runner.round) continue;
        moved = true;
        resume(runner);
      }
      if (waiting && !moved)
        breach("some threads wait at a barrier or shuffle that others never reach");
    }
  }

  void synchronize() { meet(whole_, launch_->threads); }

  int shuffle_xor(int value, int mask) {
    const auto lanes = static_cast<unsigned>(launch_->lanes);
    if (mask < 0 || mask >= launch_->lanes) breach("a shuffle reaches beyond its warp");
    const unsigned thread = position.thread.x;
    Barrier& warp = warps_.at(thread / lanes);
    auto& offers = offers_.at(warp.round % 2);
    offers.at(thread) = value;
    meet(warp, lanes);
    return offers.at(thread ^ mask);
  }

 private:
  // A fiber takes one thread after another, until one has to wait.
  struct Runner {
    context::fiber self;
    context::fiber caller;
    const Barrier* barrier = nullptr;
    unsigned round = 0;
  };

  void add_runner() {
    Runner& runner = runners_.emplace_back();
    const auto serve = [this, &runner](context::fiber&& caller) -> context::fiber {
      for (runner.caller = std::move(caller);; runner.caller = std::move(runner.caller).resume()) {
        while (started_ < launch_->threads) {
          position.thread = backwards_ ? launch_->threads - ++started_ : started_++;
          launch_->run_thread();
        }
      }
    };
    runner.self =
        context::fiber(std::allocator_arg, context::fixedsize_stack(std::size_t{64} << 10U), serve);
  }

  void resume(Runner& runner) {
    running_ = &runner;
    runner.barrier = nullptr;
    runner.self = std::move(runner.self).resume();
  }

  void meet(Barrier& barrier, unsigned threads) {
    if (++barrier.arrived == threads) {
      barrier = {0, barrier.round + 1};
      return;
    }
    Runner& runner = *running_;
    const dim3 thread = position.thread;
    runner.barrier = &barrier;
    runner.round = barrier.round;
    runner.caller = std::move(runner.caller).resume();
    position.thread = thread;
  }

  const Launch* launch_ = nullptr;
  bool backwards_ = false;
  unsigned started_ = 0;
  std::deque<Runner> runners_;
  Runner* running_ = nullptr;
  Barrier whole_;
  std::array<Barrier, 32> warps_;
  std::array<std::array<int, 1024>, 2> offers_{};  // A warp is at most one round ahead of a lane.
};

Block& own_block() {
  thread_local Block block;
  return block;
}

}  // namespace

void run_grid(const Launch& launch, std::uint64_t seed) {
  position.threads = launch.threads;
  position.blocks = launch.blocks;
  for (unsigned block = 0; block < launch.blocks; ++block) {
    position.block = seed / 2 % 2 == 0 ? block : launch.blocks - 1 - block;
    own_block().run(launch, seed % 2 != 0);
  }
}

void synchronize_block() { own_block().synchronize(); }
int shuffle_xor(int value, int mask) { return own_block().shuffle_xor(value, mask); }

}  // namespace sim
