// What the kernels of plugins/gpu need of HIP.
#pragma once

#include <hip/hip_runtime.h>

namespace lockstep::gpu::vendor {

// 32 or 64, by the GPU that is being compiled for. Only device code may use it.
#if defined(__AMDGCN_WAVEFRONT_SIZE)
inline constexpr int kLanes = __AMDGCN_WAVEFRONT_SIZE;
#elif defined(__GFX9__)
inline constexpr int kLanes = 64;
#else
inline constexpr int kLanes = 32;
#endif

__device__ inline int shuffle_xor(int value, int mask) { return __shfl_xor(value, mask); }

template <auto Kernel, class... Parameters>
hipError_t launch(unsigned blocks, unsigned threads, hipStream_t stream, Parameters... parameters) {
  static_cast<void>(hipGetLastError());
  hipLaunchKernelGGL(Kernel, dim3(blocks), dim3(threads), 0, stream, parameters...);
  return hipGetLastError();
}

}  // namespace lockstep::gpu::vendor
