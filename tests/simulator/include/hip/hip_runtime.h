// A stand-in for what hipcc adds to the runtime. A wavefront has 64 lanes.
#pragma once

#include "hip/hip_runtime_api.h"
#include "simulator/device_code.hpp"

#define SIM_CHEVRONS ::sim::configure<64>
#define hipLaunchKernelGGL(kernel, blocks, threads, shared, stream, ...) \
  SIM_CHEVRONS(kernel, blocks, threads, shared, stream)(__VA_ARGS__)

// NOLINTNEXTLINE(readability-identifier-naming)
inline int __shfl_xor(int value, int mask) { return sim::shuffle_xor(value, mask); }
