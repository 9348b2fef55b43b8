// One NCCL communicator, with the two threads that serve it. Both share its ownership.
//
// The caller makes all calls but the abort: NCCL keeps a call that is in progress in the storage of
// the thread that made it. The watchdog enforces the timeout and aborts. It calls nothing of the
// runtime, where it could be stuck behind the very collective that hangs. An abort or a release can
// hang in turn, so nobody waits for either without a deadline.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include <lockstep/collectives/call.hpp>

#include "collectives/nccl.hpp"
#include "device.hpp"

namespace lockstep::gpu {

// Thread-safe.
class Link {
 public:
  using Function = std::function<nccl::Result(const nccl::Api&, nccl::Comm)>;

  // Called by all ranks together. The joining stays open, for the caller to end().
  [[nodiscard]] static std::shared_ptr<Link> open(const Device& device, const nccl::Api& api,
                                                  const lks_group& group);

  Link(const Device& device, const nccl::Api& api, const lks_group& group);

  // Has the caller run a job, once the previous one has ended. An exception fails the link.
  void start(std::function<void()> job);

  // These three throw once the link has failed. call() is for a job, and returns when NCCL has put
  // its work on the stream.
  void call(const Function& function);
  [[nodiscard]] bool has_job_ended();
  void check();

  // The timeout applies to the oldest collective that has begun and not ended. begin() returns the
  // collective's number, and note_progress() starts its time anew.
  [[nodiscard]] std::uint64_t begin(const collectives::Call& call);
  [[nodiscard]] bool is_oldest(std::uint64_t number);
  void note_progress() noexcept;
  void end() noexcept;

  // Keeps the first cause, and has the watchdog abort.
  void fail(const plugin::Error& cause) noexcept;

  // Releases the communicator. False if that has not ended in time, or the process is exiting.
  bool close() noexcept;

 private:
  void run(std::function<void()> job);
  [[nodiscard]] nccl::Result state() const;
  void serve() noexcept;
  void release();
  void watch() noexcept;
  void mark_released() noexcept;

  const nccl::Api api_;
  const vendor::Context context_;
  const std::shared_ptr<AbortDeadline> abort_deadline_;
  const std::chrono::duration<double> timeout_;
  nccl::Comm comm_ = nullptr;  // The caller's, until it has no job and the link has failed.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable for_caller_;
  std::condition_variable for_others_;
  std::function<void()> job_;
  bool calling_ = false;
  std::deque<std::optional<collectives::Call>> open_;  // An empty one is the joining.
  std::uint64_t ended_ = 0;
  Clock::duration stalled_{};
  std::optional<plugin::Error> failure_;
  bool closing_ = false;
  bool released_ = false;
};

}  // namespace lockstep::gpu
