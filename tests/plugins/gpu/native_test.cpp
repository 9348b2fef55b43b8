// Built for the simulated device and for a real one. LOCKSTEP_BACKEND names the backend.
#include <lockstep/cuda.hpp>

#include "plugins/gpu/user_kernels.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

class OwnKernels : public WithEnv {
 protected:
  static void increment(const Tensor& x, unsigned blocks = 1) {
    Cuda::submit(x.runtime(), "increment", updates(x),
                 [blocks](cudaStream_t stream, std::span<float> values) {
                   launch_increment(stream, values, blocks);
                 });
  }

  [[nodiscard]] cudaStream_t own_stream() const {
    cudaStream_t stream = nullptr;
    EXPECT_EQ(cudaSetDevice(env.settings().device), cudaSuccess);
    EXPECT_EQ(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0), cudaSuccess);
    return stream;
  }
};

TEST_F(OwnKernels, RunInProgramOrderOnSlices) {
  const Tensor x = make({0, 0, 0});
  for (int round = 0; round < 10; ++round) {
    increment(x.slice(1, 3));
    scale(x, 2, into(x));
    env.submit("on the host", updates(x), [](auto values) { ++values[1]; });
  }
  EXPECT_EQ(values_in(x), (Doubles{0, 3069, 2046}));
}

TEST_F(OwnKernels, RunWithTheDeviceCurrent) {
  int current = -1;
  Cuda::submit(env, "look", [&](cudaStream_t) { EXPECT_EQ(cudaGetDevice(&current), cudaSuccess); });
  env.wait();
  EXPECT_EQ(current, env.settings().device);
}

TEST_F(OwnKernels, FailByNameOnALaunchErrorOrAnException) {
  const Tensor x = zeros(env, {3});
  increment(x, 0);
  EXPECT_ERROR(relu(x).wait(), failed, "\"increment\"", "invalid");
  Cuda::submit(env, "mine", writes(x), [](auto...) { throw std::runtime_error("no luck"); });
  EXPECT_ERROR(x.wait(), failed, "\"mine\"", "no luck");
  fill(x, 1);
  increment(x);
  EXPECT_EQ(sum(x).item(), 6);
}

TEST_F(OwnKernels, DrawWhatLockstepDraws) {
  const Tensor x = empty(env, {99});
  Cuda::submit(env, "draw", writes(x),
               [start = env.random().position()](cudaStream_t stream, std::span<float> values) {
                 launch_draw(stream, values, start);
               });
  EXPECT_EQ(values_in(x), values_in(uniform(env, {99})));
}

TEST_F(OwnKernels, OnTheCallersStreamTakeTurnsWithLockstep) {
  cudaStream_t stream = own_stream();
  const Tensor x = make({0, 1});
  for (int round = 0; round < 10; ++round) {
    launch_increment(stream, Cuda::lend(x, stream));
    Cuda::take_back(x, stream);
    scale(x, 2, into(x));
    if (round % 2 == 0) env.submit("on the host", updates(x), [](auto) {});
  }
  EXPECT_EQ(values_in(x), (Doubles{2046, 3070}));
  env.submit("broken", writes(x), [](auto) { throw std::runtime_error("no luck"); });
  EXPECT_ERROR(Cuda::lend(x, stream), failed, "broken");
  EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
}

TEST_F(OwnKernels, TheCallersDeviceMemoryCanBeWrappedButNotTheHosts) {
  cudaStream_t stream = own_stream();
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 16), cudaSuccess);
  {
    const Tensor x(env.wrap(memory, 16), {4});
    EXPECT_EQ(cudaMemsetAsync(memory, 0, 16, stream), cudaSuccess);
    Cuda::take_back(x, stream);
    increment(x);
    EXPECT_EQ(sum(x).item(), 4);
  }
  EXPECT_EQ(cudaFree(memory), cudaSuccess);
  EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
  float on_the_host = 0;
  EXPECT_ERROR(env.wrap(&on_the_host, 4), invalid_argument, "not memory of cuda device");
}

TEST_F(OwnKernels, AreRefusedByAnotherBackend) {
  const Env cpu({.backend = "cpu", .device = 0});
  EXPECT_ERROR(increment(zeros(cpu, {1})), unsupported, "cuda code", "cpu backend");
}

}  // namespace
}  // namespace lockstep::test
