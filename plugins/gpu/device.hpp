// A GPU as an asynchronous device.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <vector>

#include <lockstep/plugin/backend.hpp>

#include "memory.hpp"
#include "range_checks.hpp"

namespace lockstep::gpu {

using Clock = std::chrono::steady_clock;

// While a collective is being aborted, the time from which a busy stream means a lost device.
using AbortDeadline = std::atomic<Clock::time_point>;

// The kernels that a device loads when it opens. Filled while the plugin itself loads.
[[nodiscard]] std::vector<const void*>& kernels();

class Device final : public plugin::Device {
 public:
  static int count(const plugin::Host& host);
  static void describe(const plugin::Host& host, int index, lks_device_info& info);

  Device(const plugin::Host& host, int index);

  [[nodiscard]] lks_memory* allocate(std::uint64_t bytes) override {
    return static_cast<lks_memory*>(allocate_on(context_, bytes));
  }
  void free(lks_memory* memory) noexcept override { free_on(context_, memory); }
  [[nodiscard]] void* allocate_staging(std::uint64_t bytes) override;
  void free_staging(void* address) noexcept override;
  [[nodiscard]] lks_memory* wrap(void* address, std::uint64_t bytes) const;

  [[nodiscard]] std::unique_ptr<plugin::Stream> create_stream(int role) override;
  [[nodiscard]] std::unique_ptr<plugin::Event> create_event() override;

  [[nodiscard]] const plugin::Host& host() const { return host_; }
  [[nodiscard]] const vendor::Context& context() const { return context_; }
  [[nodiscard]] RangeChecks& range_checks() { return range_checks_; }
  [[nodiscard]] const std::shared_ptr<AbortDeadline>& abort_deadline() const {
    return abort_deadline_;
  }

 private:
  const plugin::Host host_;
  const int index_;
  const vendor::Context context_;
  RangeChecks range_checks_;
  const std::shared_ptr<AbortDeadline> abort_deadline_ =
      std::make_shared<AbortDeadline>(Clock::time_point::max());
};

}  // namespace lockstep::gpu
