// Passes states and decisions between ranks. It may change at any time.
#pragma once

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

// Lets ranks agree on when to leave a loop. The votes have a communicator of their own, and wait
// for no asynchronous device.
class Ballot {
 public:
  explicit Ballot(Communicator world) : world_(std::move(world)) {}

  // Returns the greatest of all ranks' wishes.
  [[nodiscard]] int poll(int wish);

  void abort(const std::string& cause) const noexcept { world_.abort(cause); }

 private:
  std::optional<Env> host_;  // Carries them in place of such a device.
  Communicator world_;
  Tensor vote_;
};

}  // namespace lockstep::detail
