// The user's own HIP code and streams, on the hip backend. detail/native.hpp has the calls.
//
// Thread safety: as for the Runtime that a call is given.
#pragma once

#include <hip/hip_runtime_api.h>

#include <lockstep/detail/native.hpp>

namespace lockstep {
namespace detail {

struct HipApi {
  using Stream = hipStream_t;
  static constexpr std::string_view kName = "hip";

  static std::string take_error() {
    const hipError_t error = hipGetLastError();
    if (error == hipSuccess || error == hipErrorNotReady) return {};
    return std::string(hipGetErrorName(error)) + ": " + hipGetErrorString(error);
  }
};

}  // namespace detail

using Hip = detail::Native<detail::HipApi>;

}  // namespace lockstep
