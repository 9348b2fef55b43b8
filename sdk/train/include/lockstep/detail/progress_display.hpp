// Writes how training goes on standard output. It may change at any time.
#pragma once

#include <chrono>

#include <lockstep/trainer.hpp>

namespace lockstep::detail {

// For the trainer and for a user's own loop. Every rank has one, and rank 0's writes.
class ProgressDisplay {
 public:
  // `epochs` may be kNoLimit.
  ProgressDisplay(ProgressStyle style, Communicator world, std::int64_t epochs);

  // Reading a loss waits for the device, so steps are shown at intervals.
  [[nodiscard]] bool is_step_due() const;
  void show_step(const TrainState& state, double loss, std::int64_t planned_steps);

  void show_epoch(const TrainState& state);
  void show_evaluation(const TrainState& state);
  void show_end(const TrainState& state);
  void erase_bar();

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  [[nodiscard]] std::string heading(std::int64_t epoch) const;

  Communicator world_;
  ProgressStyle style_;
  std::int64_t epochs_;
  Seconds interval_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
  bool has_bar_ = false;
};

}  // namespace lockstep::detail
