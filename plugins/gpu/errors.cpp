#include "errors.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace lockstep::gpu {
namespace {

// CUDA and HIP give their errors the same numbers.
constexpr int kInvalidValue = 1;
constexpr int kOutOfMemory = 2;
constexpr int kUnloading = 4;
constexpr std::array kSticky{214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721};

}  // namespace

void raise(Status status, const char* action) {
  ignore(status);  // Or it would be taken for the error of the user's next launch.
  const int code = static_cast<int>(status);
  std::string text = std::string(action) + ": " + GPU(GetErrorString)(status) + " (" +
                     vendor::kApi + " error " + std::to_string(code) + ")";
  if (code == kUnloading) throw plugin::Error::lost_device(text + ". The process is exiting.");
  if (std::ranges::count(kSticky, code) > 0) {
    throw plugin::Error::lost_device(
        text +
        ". The device is lost until a new process starts, perhaps because of an earlier kernel.");
  }
  if (const std::string advice = vendor::advice(status); !advice.empty())
    throw plugin::Error(LKS_NO_DEVICE, text + ". " + advice);
  if (code == kOutOfMemory) throw plugin::Error(LKS_OUT_OF_MEMORY, text);
  throw plugin::Error(code == kInvalidValue ? LKS_INVALID_ARGUMENT : LKS_FAILED, text);
}

std::string visibility(std::initializer_list<const char*> variables) {
  std::string text;
  for (const char* name : variables) {
    const char* value = std::getenv(name);
    if (value != nullptr)
      text.append(text.empty() ? " (" : ", ")
          .append(name)
          .append(" is \"")
          .append(value)
          .append("\"");
  }
  return text.empty() ? text : text + ")";
}

}  // namespace lockstep::gpu
