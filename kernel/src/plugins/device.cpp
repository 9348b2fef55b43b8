#include "plugins/device.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include <lockstep/detail/logger.hpp>

namespace lockstep::detail {

Device::Device(Plugin plugin, const Config& config, Settings& settings, ParallelFor parallel_for)
    : plugin_(std::move(plugin)),
      options_(plugin_.option_values(config)),
      settings_(settings),
      parallel_for_(std::move(parallel_for)),
      host_{
          .struct_size = sizeof(lks_host),
          .context = this,
          .log =
              [](void* self, int32_t level, const char* message) {
                const auto known =
                    static_cast<LogLevel>(std::clamp<int32_t>(level, LKS_LOG_ERROR, LKS_LOG_DEBUG));
                log(static_cast<Device*>(self)->settings_, known, message);
              },
          .option =
              [](void* self, const char* name) {
                const auto& options = static_cast<Device*>(self)->options_;
                const auto found = options.find(name);
                return found != options.end() ? found->second.c_str() : nullptr;
              },
          .parallel_for =
              [](void* self, uint64_t count, void (*body)(void*, uint64_t), void* argument) {
                static_cast<Device*>(self)->parallel_for_(count, body, argument);
              },
      } {
  try {
    open(config, settings);
  } catch (...) {
    close();
    throw;
  }
}

void Device::open(const Config& config, Settings& settings) {
  const std::string context = fmt::format("cannot start the {} backend", settings.backend);
  std::vector<std::string> keys;
  keys.reserve(options_.size());
  for (const auto& [name, value] : options_) keys.push_back(settings.backend + "." + name);
  warn_of_unknown_keys(config, settings, &keys);

  int32_t count = 0;
  call(context, backend().device_count, &host_, &count);
  if (count <= 0) throw Error(ErrorCode::no_device, context + ": it has no device");
  const auto chosen = config.find("device");
  settings.device = chosen ? static_cast<int>(chosen->integer(0, count - 1))
                           : settings.placement.local_rank % count;

  info_.struct_size = sizeof(info_);
  call(context, backend().device_describe, &host_, settings.device, &info_);
  call(context, backend().device_open, &host_, settings.device, &handle_);
  for (std::size_t role = 0; role < kStreamCount; ++role) {
    call(context, backend().stream_create, handle_, static_cast<int32_t>(role), &streams_[role]);
  }
}

void Device::abandon(const std::exception_ptr& cause) noexcept {
  std::call_once(abandoning_, [&] {
    loss_ = cause;
    abandoned_ = true;
  });
}

void Device::close() noexcept {
  if (abandoned()) return;
  for (lks_stream* stream : streams_) {
    if (stream != nullptr) backend().stream_destroy(stream);
  }
  if (handle_ != nullptr) backend().device_close(handle_);
}

}  // namespace lockstep::detail
