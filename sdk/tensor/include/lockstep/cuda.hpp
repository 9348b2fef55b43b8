// The user's own CUDA code and streams, on the cuda backend. detail/native.hpp has the calls.
//
// Thread safety: as for the Runtime that a call is given.
#pragma once

#include <cuda_runtime_api.h>

#include <lockstep/detail/native.hpp>

namespace lockstep {
namespace detail {

struct CudaApi {
  using Stream = cudaStream_t;
  static constexpr std::string_view kName = "cuda";

  static std::string take_error() {
    const cudaError_t error = cudaGetLastError();
    if (error == cudaSuccess || error == cudaErrorNotReady) return {};
    return std::string(cudaGetErrorName(error)) + ": " + cudaGetErrorString(error);
  }
};

}  // namespace detail

using Cuda = detail::Native<detail::CudaApi>;

}  // namespace lockstep
