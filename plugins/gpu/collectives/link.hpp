// One NCCL communicator, and the watchdog that ends it.
//
// The watchdog is a thread of its own, since any other may be stuck in the runtime behind the very
// collective that hangs. It calls nothing of the runtime. It also does the abort and the release,
// which can hang in turn: nobody waits for those without a deadline.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include <lockstep/plugin/call.hpp>

#include "collectives/nccl.hpp"
#include "device.hpp"

namespace lockstep::gpu {

// Thread-safe. The watchdog shares its ownership.
class Link {
 public:
  using Function = std::function<nccl::Result(const nccl::Api&, nccl::Comm)>;

  // Called by all ranks together.
  [[nodiscard]] static std::shared_ptr<Link> open(const Device& device, const nccl::Api& api,
                                                  const lks_group& group);

  Link(const Device& device, const nccl::Api& api, const lks_group& group);

  // Makes NCCL calls. They are on their stream only once is_ready(), and until then nothing else
  // may be called here or put on that stream. These three throw once the link has failed.
  void call(const Function& function);
  [[nodiscard]] bool is_ready();
  void check();

  // The oldest collective that has begun and not ended is the one that the timeout applies to.
  void begin(const plugin::Call& call);
  void end() noexcept;

  // Keeps the first cause, and has the watchdog abort.
  void fail(const plugin::Error& cause) noexcept;

  // Has the watchdog release the communicator. False if that has not ended in time.
  bool close() noexcept;

 private:
  void accept(nccl::Result result);
  [[nodiscard]] nccl::Result state() const;
  void watch() noexcept;
  [[nodiscard]] bool await_the_end();
  [[nodiscard]] bool finalize();

  const nccl::Api api_;
  const vendor::Context context_;
  const std::shared_ptr<AbortDeadline> abort_deadline_;
  const std::chrono::duration<double> timeout_;

  std::timed_mutex calling_;  // Held around NCCL's calls. Taken before mutex_.
  nccl::Comm comm_ = nullptr;
  bool in_progress_ = false;  // Guarded by calling_.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::deque<std::optional<plugin::Call>> open_;  // An empty one is the joining.
  std::uint64_t ended_ = 0;
  std::optional<plugin::Error> failure_;
  bool closing_ = false;
  bool released_ = false;
};

}  // namespace lockstep::gpu
