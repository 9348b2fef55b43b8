// Turns SIGINT, SIGTERM and SIGUSR1 into a request to stop. It may change at any time.
#pragma once

#include <string>

namespace lockstep::detail {

// The handlers are there while any such object is. A signal that is ignored stays so, and a second
// SIGINT ends the process.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  // The latest that has come, or 0.
  [[nodiscard]] static int latest() noexcept;
};

// Throws ErrorCode::stopped. If nothing catches that, the process exits with its status.
[[noreturn]] void throw_stopped(const std::string& message);

}  // namespace lockstep::detail
