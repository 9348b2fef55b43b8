// Turns the runtime's errors into the plugin's.
#pragma once

#include <initializer_list>
#include <string>

#include "vendor.hpp"

namespace lockstep::gpu {

using Status = GPU(Error_t);
using Scope = vendor::Context::Scope;

[[noreturn]] void raise(Status status, const char* action);

inline void check(Status status, const char* action) {
  if (status != GPU(Success)) raise(status, action);
}

// For a release, which cannot be put right and may come while the runtime unloads.
inline void ignore(Status status) noexcept {
  if (status != GPU(Success)) static_cast<void>(GPU(GetLastError)());
}

// Such as ` (CUDA_VISIBLE_DEVICES is "")`, for those of the variables that are set.
[[nodiscard]] std::string visibility(std::initializer_list<const char*> variables);

}  // namespace lockstep::gpu
