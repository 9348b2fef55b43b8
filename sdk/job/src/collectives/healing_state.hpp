// This process's part in a job under `lockstep run --heal`: its generation, and its launcher.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include <lockstep/rendezvous/generation.hpp>
#include <lockstep/rendezvous/store_client.hpp>

namespace lockstep::detail {

// It lasts as long as the process. A thread of its own answers for the process's life, and aborts
// its communicators as soon as the launcher has lost a member.
class HealingState {
 public:
  using Json = nlohmann::json;

  // Null unless the job heals.
  [[nodiscard]] static HealingState* of(const std::shared_ptr<const Rendezvous>& rendezvous,
                                        const Settings& settings);

  // These are thread-safe. A replacement is in generation -1 until it has been admitted.
  [[nodiscard]] Generation generation() const;
  [[nodiscard]] int generation_number() const noexcept { return number_; }
  [[nodiscard]] bool is_replacement() const noexcept { return number_ < 0; }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] bool has_changes() const noexcept { return changes_in_ == number_; }

  // `abort` is called once that generation is over.
  void on_end_of(int generation, std::function<void()> abort);
  void end_generation();
  void enter(Generation next);

  // Waits for as long as the launcher says so.
  Json call(const Json& message) const;
  void report_abort() const;

  // Whether a collective has been submitted outside a transaction since the last one.
  std::atomic<bool> has_loose_calls = false;
  std::atomic<bool> is_in_transaction = false;

  // The rest belongs to the thread that makes the transactions.
  std::int64_t committed = 0;
  bool is_newcomer = false;                   // Until the end of its first step.
  bool is_loading = false;                    // A newcomer is taking in its state.
  std::vector<std::function<void()>> duties;  // Those that rank 0 may not have done.
  std::pair<std::int64_t, int> latest_line;   // `committed` at that time, and a count.
  Json told_position;

 private:
  HealingState(std::shared_ptr<const Rendezvous> rendezvous, const Settings& settings);

  void watch();
  void abort_up_to(int generation);

  const std::shared_ptr<const Rendezvous> rendezvous_;
  const std::chrono::duration<double> timeout_;
  std::atomic<int> number_ = -1;
  std::atomic<int> rank_;
  std::atomic<int> size_;
  std::atomic<int> changes_in_ = -2;

  mutable std::mutex mutex_;  // Guards the rest.
  Generation generation_;
  int ended_ = -1;  // The latest generation that is known to be over.
  std::multimap<int, std::function<void()>> aborts_;
};

}  // namespace lockstep::detail
