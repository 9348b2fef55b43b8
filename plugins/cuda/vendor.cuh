// What the kernels of plugins/gpu need of CUDA.
#pragma once

#include <cuda_runtime.h>

#include <array>

// Keeps a kernel's registers so few that two blocks fit a multiprocessor.
#define LOCKSTEP_TWO_BLOCKS_OF(threads) __launch_bounds__(threads, 2)

namespace lockstep::gpu::vendor {

inline constexpr int kLanes = 32;

// All lanes of the warp must call it.
__device__ inline int shuffle_xor(int value, int mask) {
  return __shfl_xor_sync(0xFFFFFFFFU, value, mask);
}

template <auto Kernel, class... Parameters>
cudaError_t launch(unsigned blocks, unsigned threads, cudaStream_t stream,
                   Parameters... parameters) {
  std::array<void*, sizeof...(Parameters)> arguments{static_cast<void*>(&parameters)...};
  return cudaLaunchKernel(Kernel, dim3(blocks), dim3(threads), arguments.data(), 0, stream);
}

}  // namespace lockstep::gpu::vendor
