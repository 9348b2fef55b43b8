// Passes states and decisions between ranks. It may change at any time.
#pragma once

#include <lockstep/communicator.hpp>
#include <lockstep/env.hpp>
#include <lockstep/state.hpp>

namespace lockstep::detail {

// All ranks call each of these together, and wait. A replacement that has not joined yet is alone
// in them, and gets a null from rank 0.

// Rank 0's state. The others get tensors of their own.
[[nodiscard]] State broadcast_state(const Communicator& world, const State& state);

// Every rank's state, for those whose tensors are small.
[[nodiscard]] std::vector<State> gather_states(const Communicator& world, const State& own);

// Runs the function on rank 0. Every rank gets what it returns, or an Error like what it throws.
[[nodiscard]] State on_rank_zero(const Communicator& world, const std::function<State()>& function);

// Throws on every rank, naming the setting, unless all give the same values.
void check_agreement(const Communicator& world,
                     std::initializer_list<std::pair<std::string_view, std::uint64_t>> settings);

// Lets ranks agree on small things that their hosts know, with no wait for an asynchronous device.
class ControlChannel {
 public:
  // On a synchronous device: whether the votes take their turn among the communicator's calls, or
  // have a communicator of their own, which lasts as long as the Env.
  enum class Order : std::uint8_t { with_collectives, apart };

  ControlChannel(Communicator world, Order order) : world_(std::move(world)), order_(order) {}

  [[nodiscard]] const Communicator& world() const noexcept { return world_; }

  // Returns the greatest of all ranks' values, one by one.
  [[nodiscard]] std::vector<std::uint8_t> poll(const std::vector<std::uint8_t>& own);

  // Begins a call that all ranks must make together. If another does not, the error names the call.
  void enter_collective(std::string_view call);

  // Fails the communicator, and the votes.
  void abort(const std::string& cause) const noexcept;

 private:
  [[nodiscard]] const Communicator& carrier();

  std::optional<Env> host_;  // Carries them in place of such a device.
  Communicator world_;
  Order order_;
  std::optional<Communicator> carrier_;
};

}  // namespace lockstep::detail
