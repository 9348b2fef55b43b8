// A stand-in for what nvcc adds to the runtime. A warp has 32 lanes.
#pragma once

#include <utility>

#include "cuda_runtime_api.h"
#include "simulator/device_code.hpp"

#define SIM_CHEVRONS ::sim::configure<32>

// NOLINTBEGIN(readability-identifier-naming)
inline int __shfl_xor_sync(unsigned /*lanes*/, int value, int mask) {
  return sim::shuffle_xor(value, mask);
}

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads,
                             void** arguments, std::size_t shared, cudaStream_t stream) {
  return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    return SIM_CHEVRONS(kernel, blocks, threads, shared,
                        stream)(*static_cast<Parameters*>(arguments[Index])...);
  }(std::index_sequence_for<Parameters...>{});
}
// NOLINTEND(readability-identifier-naming)
