// Estimates pi with a kernel of the user's own, to the same bits on 1 to 8 GPUs, in CUDA or HIP.
#include <cstdio>
#include <vector>

// Not lockstep.hpp: the Clang 15 of HIP 5.2 crashes on the maps in the trainer's headers.
#include <lockstep/arithmetic.hpp>
#include <lockstep/communicator.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/env.hpp>
#include <lockstep/plugin/philox.h>

#if defined(__HIPCC__) || defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime.h>

#include <lockstep/hip.hpp>
using Gpu = lockstep::Hip;
#else
#include <cuda_runtime.h>

#include <lockstep/cuda.hpp>
using Gpu = lockstep::Cuda;
#endif

namespace {

constexpr int kShards = 8;
constexpr unsigned kBlocks = 256;
constexpr unsigned kThreads = 256;
constexpr std::int64_t kDarts = std::int64_t{kBlocks} * kThreads;  // In each shard.

__global__ void throw_darts(float* hits, lockstep::RandomPosition start) {
  const unsigned dart = blockIdx.x * blockDim.x + threadIdx.x;
  const lks_philox_block random = lks_philox(start.key, start.stream, start.counter + dart);
  const float x = lks_unit_float(random.words[0]);
  const float y = lks_unit_float(random.words[1]);
  hits[dart] = x * x + y * y < 1 ? 1 : 0;
}

void estimate() {
  lockstep::Env env;
  const auto world = lockstep::join(env);
  const lockstep::Range held = world.shards_held(kShards);
  std::vector<lockstep::Tensor> counts;
  for (auto shard = held.begin; shard < held.end; ++shard) {
    const auto start = lockstep::RandomStream(env.settings().seed, "darts", shard).take(4 * kDarts);
    const auto hits = lockstep::empty(env, {kDarts});
    Gpu::submit(env, "throw darts", writes(hits), [start](Gpu::Stream stream, std::span<float> to) {
      throw_darts<<<kBlocks, kThreads, 0, stream>>>(to.data(), start);
    });
    counts.push_back(lockstep::sum(hits));  // Runs after the kernel, with no wait on the host.
  }
  const double total = world.shard_sum(counts, kShards).item();
  if (world.rank() == 0) std::printf("pi is about %.6f\n", 4 * total / (kShards * kDarts));
  env.close();
}

}  // namespace

int main() {
  try {
    estimate();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "pi: %s\n", error.what());
    return lockstep::exit_status(error);
  }
}
