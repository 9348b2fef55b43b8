// NVML, which numbers the host's GPUs whatever hides them from the runtime.
#include "simulator.hpp"

namespace {

enum Result : int {
  kSuccess = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNotFound = 6,
  kLost = 15
};

std::atomic<int> users{0};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

Result nvmlInit_v2() {
  ++users;
  return kSuccess;
}

Result nvmlShutdown() { return users-- > 0 ? kSuccess : kUninitialized; }

const char* nvmlErrorString(Result result) {
  if (result == kNotSupported) return "Not Supported";
  return result == kLost ? "GPU is lost" : "simulated error";
}

Result nvmlDeviceGetHandleByPciBusId_v2(const char* address, void** device) {
  if (users == 0) return kUninitialized;
  const std::string text = address;
  if (!text.starts_with("0000:") || !text.ends_with(":00.0")) return kInvalidArgument;
  if (std::stoi(text.substr(5), nullptr, 16) - 0x10 >= sim::get("devices")) return kNotFound;
  *device = &users;
  return sim::get("off_the_bus") != 0 ? kLost : kSuccess;
}

Result nvmlDeviceGetTotalEccErrors(void* device, int kind, int counter,
                                   unsigned long long* errors) {
  if (device != &users) return kInvalidArgument;
  if (sim::get("ecc_errors") < 0) return kNotSupported;
  *errors = kind == 1 && counter == 0 ? sim::get("ecc_errors") : 1000;  // Corrected, or long past.
  return kSuccess;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
