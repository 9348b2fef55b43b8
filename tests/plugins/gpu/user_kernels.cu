#include <cuda_runtime.h>

#include <lockstep/plugin/philox.h>

#include "plugins/gpu/user_kernels.hpp"

namespace {

__global__ void increment(float* values) { values[threadIdx.x] += 1; }

__global__ void draw(float* values, lockstep::RandomPosition start) {
  const unsigned i = threadIdx.x;
  values[i] =
      lks_unit_float(lks_philox(start.key, start.stream, start.counter + i / 4).words[i % 4]);
}

}  // namespace

void launch_increment(cudaStream_t stream, std::span<float> values, unsigned blocks) {
  const auto threads = static_cast<unsigned>(values.size());
  increment<<<blocks, threads, 0, stream>>>(values.data());
}

void launch_draw(cudaStream_t stream, std::span<float> values, lockstep::RandomPosition start) {
  const auto threads = static_cast<unsigned>(values.size());
  draw<<<1, threads, 0, stream>>>(values.data(), start);
}
