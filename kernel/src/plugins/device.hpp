// An open device of a plugin, with its streams.
#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/config.hpp>
#include <lockstep/detail/plugins.hpp>
#include <lockstep/detail/task.hpp>
#include <lockstep/plugin/abi.h>
#include <lockstep/settings.hpp>

namespace lockstep::detail {

// The ABI's parallel_for.
using ParallelFor =
    std::function<void(std::uint64_t count, void (*body)(void*, std::uint64_t), void* argument)>;

inline constexpr std::size_t kStreamCount = 4;

class Device {
 public:
  // Chooses the device, and notes the choice in the settings. They must outlive this.
  Device(Plugin plugin, const Config& config, Settings& settings, ParallelFor parallel_for);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device() { close(); }

  [[nodiscard]] const Plugin& plugin() const noexcept { return plugin_; }
  [[nodiscard]] const lks_backend& backend() const noexcept { return plugin_.backend; }
  [[nodiscard]] const lks_device_info& info() const noexcept { return info_; }
  [[nodiscard]] lks_device* handle() const noexcept { return handle_; }

  [[nodiscard]] lks_stream* stream(Lane lane) const noexcept {
    return lane == Lane::host ? nullptr : streams_[static_cast<std::size_t>(lane)];
  }

  [[nodiscard]] bool asynchronous() const noexcept {
    return (info_.flags & LKS_DEVICE_ASYNCHRONOUS) != 0;
  }
  [[nodiscard]] bool host_addressable() const noexcept {
    return (info_.flags & LKS_DEVICE_HOST_ADDRESSABLE) != 0;
  }

  // From now on nothing is released or awaited, because the device may still be running, or hung.
  // The first cause is kept, and may be read once abandoned() is true.
  void abandon(const std::exception_ptr& cause) noexcept;
  [[nodiscard]] const std::exception_ptr& loss() const noexcept { return loss_; }
  [[nodiscard]] bool abandoned() const noexcept { return abandoned_; }

 private:
  void open(const Config& config, Settings& settings);
  void close() noexcept;

  const Plugin plugin_;
  const std::map<std::string, std::string, std::less<>> options_;
  const Settings& settings_;
  const ParallelFor parallel_for_;
  const lks_host host_;
  lks_device_info info_{};
  lks_device* handle_ = nullptr;
  std::array<lks_stream*, kStreamCount> streams_{};
  std::once_flag abandoning_;
  std::exception_ptr loss_;
  std::atomic<bool> abandoned_{false};
};

}  // namespace lockstep::detail
