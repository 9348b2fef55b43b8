// Passes states and decisions between ranks. It may change at any time.
#pragma once

#include <deque>

#include <lockstep/communicator.hpp>
#include <lockstep/env.hpp>
#include <lockstep/state.hpp>

namespace lockstep::detail {

// All ranks call each of these together, and wait.

// Rank 0's state. The others get tensors of their own.
[[nodiscard]] State broadcast_state(const Communicator& world, const State& state);

// Every rank's state, for those whose tensors are small.
[[nodiscard]] std::vector<State> gather_states(const Communicator& world, const State& own);

// Runs the function on rank 0. Every rank gets what it returns, or an Error like what it throws.
[[nodiscard]] State on_rank_zero(const Communicator& world, const std::function<State()>& function);

// Throws on every rank, naming the setting, unless all give the same values.
void check_agreement(const Communicator& world,
                     std::initializer_list<std::pair<std::string_view, std::uint64_t>> settings);

// Lets ranks agree on when to leave a loop, without waiting for each other in every round.
class Ballot {
 public:
  explicit Ballot(Communicator world) : world_(std::move(world)) {}

  // A wish is above 0, and is repeated until granted. Returns the greatest, in the same round on
  // every rank, or 0. That is this round if all ranks wish or `waits`, and else a few rounds later.
  [[nodiscard]] int poll(int wish, bool waits);

  void abort(const std::string& cause) const noexcept { world_.abort(cause); }

 private:
  std::optional<Env>
      host_;  // Carries the votes of an asynchronous device, so that none waits for it.
  Communicator world_;
  std::deque<Tensor> open_;
};

}  // namespace lockstep::detail
