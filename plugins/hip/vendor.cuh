// What the kernels of plugins/gpu need of HIP.
#pragma once

#include <hip/hip_runtime.h>

// HIP's second bound counts wavefronts, and shared memory would not allow two on every GPU.
#define LOCKSTEP_TWO_BLOCKS_OF(threads) __launch_bounds__(threads)

namespace lockstep::gpu::vendor {

// A wavefront has 32 or 64 lanes, so shuffles stay within 32.
inline constexpr int kLanes = 32;

__device__ inline int shuffle_xor(int value, int mask) { return __shfl_xor(value, mask); }

template <auto Kernel, class... Parameters>
hipError_t launch(unsigned blocks, unsigned threads, hipStream_t stream, Parameters... parameters) {
  static_cast<void>(hipGetLastError());
  hipLaunchKernelGGL(Kernel, dim3(blocks), dim3(threads), 0, stream, parameters...);
  return hipGetLastError();
}

}  // namespace lockstep::gpu::vendor
