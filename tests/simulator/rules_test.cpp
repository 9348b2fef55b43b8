// Breaks each rule that the simulated device enforces.
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <csignal>
#include <thread>

#include "collectives/nccl.hpp"
#include "simulator/control.hpp"

namespace {

namespace nccl = lockstep::gpu::nccl;

// Each statement runs in a child, so this process never starts the simulated runtime.
#define EXPECT_BREACH(statement, rule) \
  EXPECT_EXIT(statement, testing::ExitedWithCode(sim::kBreachStatus), rule)
#define EXPECT_THAT_IN_A_CHILD(condition) \
  EXPECT_EXIT(_exit((condition) ? 0 : 1), testing::ExitedWithCode(0), "")

__global__ void store(float* to) { to[threadIdx.x] = 1; }

__global__ void swap_halves(float* to, bool synchronizes) {
  __shared__ float values[64];  // NOLINT(*-avoid-c-arrays)
  values[threadIdx.x] = 1;
  if (synchronizes) __syncthreads();
  to[threadIdx.x] = values[threadIdx.x ^ 32U];
}

__global__ void half_synchronizes() {
  if (threadIdx.x < 32) __syncthreads();
}

__global__ void shuffle(int mask) { __shfl_xor_sync(~0U, 1, mask); }

struct Gpu {
  Gpu() {
    cudaStreamCreateWithPriority(&first, 0, 0);
    cudaStreamCreateWithPriority(&second, 0, 0);
    cudaEventCreateWithFlags(&event, 0);
    for (float** buffer : {&memory, &other}) cudaMalloc(reinterpret_cast<void**>(buffer), kBytes);
    cudaHostAlloc(reinterpret_cast<void**>(&pinned), kBytes, 0);
  }

  cudaError_t write(cudaStream_t stream, unsigned blocks = 1, unsigned threads = 64) const {
    return SIM_CHEVRONS(store, blocks, threads, 0, stream)(memory);
  }
  void read(cudaStream_t stream) const {
    cudaMemcpyAsync(pinned, memory, kBytes, cudaMemcpyDeviceToHost, stream);
  }
  [[nodiscard]] float total() const {
    read(first);
    cudaStreamSynchronize(first);
    float sum = 0;
    for (int i = 0; i < 64; ++i) sum += pinned[i];
    return sum;
  }

  static constexpr std::size_t kBytes = 256;
  cudaStream_t first = nullptr;
  cudaStream_t second = nullptr;
  cudaEvent_t event = nullptr;
  float* memory = nullptr;
  float* other = nullptr;
  float* pinned = nullptr;
};

template <class Steps>
auto on_gpu(const Steps& steps) {
  return steps(Gpu());
}

// A function of a fresh GPU `g`, which is called at once.
#define WITH_GPU(...) on_gpu([](const Gpu& g) { __VA_ARGS__; })

TEST(Rules, CorrectlyOrderedStreamsBreakNone) {
  EXPECT_THAT_IN_A_CHILD(WITH_GPU(g.write(g.second); cudaEventRecord(g.event, g.second);
                                  cudaStreamWaitEvent(g.first, g.event, 0);
                                  return g.total() == 64));
}

TEST(Rules, AStreamMustWaitForAWriter) {
  EXPECT_BREACH(WITH_GPU(g.write(g.first); g.read(g.second)),
                "without waiting for the stream that writes");
}

TEST(Rules, MemoryMustNotBeReusedWhileItIsRead) {
  EXPECT_BREACH(WITH_GPU(g.read(g.first); g.write(g.second)),
                "without waiting for a stream that reads");
}

TEST(Rules, TheSourceOfAnUploadMustStayAsItIs) {
  EXPECT_BREACH(WITH_GPU(sim::set("held", 1); g.pinned[0] = 1;
                         cudaMemcpyAsync(g.memory, g.pinned, 4, cudaMemcpyHostToDevice, g.first);
                         g.pinned[0] = 2; sim::set("held", 0); cudaStreamSynchronize(g.first)),
                "changed the source");
}

TEST(Rules, TheCurrentDeviceBelongsToTheThread) {
  EXPECT_BREACH((cudaSetDevice(1), WITH_GPU(std::thread([&] { g.write(g.first); }).join())),
                "current device is 0");
}

TEST(Rules, MemoryBelongsToItsDevice) {
  EXPECT_BREACH(WITH_GPU(cudaSetDevice(1); g.write(Gpu().first)), "another device's memory");
}

TEST(Rules, TheDefaultStreamAndADestroyedOneAreNotForUse) {
  EXPECT_BREACH(WITH_GPU(g.write(nullptr)), "default stream");
  EXPECT_BREACH(WITH_GPU(cudaStreamDestroy(g.first); g.write(g.first)), "destroyed");
}

TEST(Rules, AnEventMustHaveBeenRecorded) {
  EXPECT_BREACH(WITH_GPU(cudaEventQuery(g.event)), "never recorded");
  EXPECT_BREACH(WITH_GPU(cudaStreamWaitEvent(g.first, g.event, 0)), "never recorded");
}

TEST(Rules, APendingEventMustNotBeRecordedAgain) {
  EXPECT_BREACH(WITH_GPU(sim::set("held", 1); cudaEventRecord(g.event, g.first);
                         cudaEventRecord(g.event, g.first)),
                "while it was pending");
}

TEST(Rules, ACopyNeedsPinnedMemoryAndMustFit) {
  EXPECT_BREACH(WITH_GPU(float value = 0;
                         cudaMemcpyAsync(g.memory, &value, 4, cudaMemcpyHostToDevice, g.first)),
                "pageable");
  EXPECT_BREACH(WITH_GPU(cudaMemsetAsync(g.memory, 0, Gpu::kBytes + 1, g.first)), "beyond");
}

TEST(Rules, FreedMemoryIsGone) {
  EXPECT_BREACH(WITH_GPU(cudaFree(g.memory); g.write(g.first)), "has been freed");
  EXPECT_BREACH(WITH_GPU(cudaFree(g.memory); cudaFree(g.memory)), "not allocated");
}

TEST(Rules, FreeingWaitsForTheDevice) {
  EXPECT_THAT_IN_A_CHILD(WITH_GPU(g.write(g.second); cudaFree(g.other);
                                  return g.total() == 64 && sim::get("synchronizations") == 2));
}

TEST(Rules, TheHostCannotReadDeviceMemoryNorAKernelWriteBeyondIt) {
  EXPECT_EXIT(WITH_GPU(_exit(static_cast<int>(*g.memory))), testing::KilledBySignal(SIGSEGV), "");
  EXPECT_EXIT(WITH_GPU(g.write(g.first, 1, 65); cudaStreamSynchronize(g.first)),
              testing::KilledBySignal(SIGSEGV), "");
}

TEST(Rules, ALaunchNeedsABlock) {
  EXPECT_THAT_IN_A_CHILD(WITH_GPU(return g.write(g.first, 0) == 9 && cudaGetLastError() == 9));
}

TEST(Rules, AStickyErrorStays) {
  EXPECT_THAT_IN_A_CHILD(WITH_GPU(sim::set("sticky_error", 700); g.write(g.first);
                                  cudaStreamSynchronize(g.first); sim::set("sticky_error", 0);
                                  cudaGetLastError(); return g.write(g.second) == 700));
}

TEST(Rules, TheRuntimeUnloadsAtExit) {
  const auto program = [] {
    static void* memory = nullptr;
    std::atexit([] { _exit(cudaFree(memory)); });
    cudaMalloc(&memory, 4);
    std::exit(0);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(4), "");
}

TEST(Rules, SharedMemoryNeedsABarrier) {
  EXPECT_THAT_IN_A_CHILD(WITH_GPU(SIM_CHEVRONS(swap_halves, 1, 64, 0, g.first)(g.memory, true);
                                  return g.total() == 64));
  EXPECT_THAT_IN_A_CHILD(WITH_GPU(SIM_CHEVRONS(swap_halves, 1, 64, 0, g.first)(g.memory, false);
                                  return g.total() == 32));
}

TEST(Rules, AllThreadsMustReachABarrier) {
  EXPECT_BREACH(WITH_GPU(SIM_CHEVRONS(half_synchronizes, 1, 64, 0, g.first)();
                         cudaStreamSynchronize(g.first)),
                "never reach");
}

TEST(Rules, AShuffleStaysWithinItsWarp) {
  EXPECT_BREACH(
      WITH_GPU(SIM_CHEVRONS(shuffle, 1, 64, 0, g.first)(32); cudaStreamSynchronize(g.first)),
      "beyond its warp");
  EXPECT_THAT_IN_A_CHILD(WITH_GPU(sim::configure<64>(shuffle, 1, 64, 0, g.first)(32);
                                  return cudaStreamSynchronize(g.first) == 0));
}

cublasStatus_t square(const Gpu& g, cublasHandle_t handle, cudaStream_t stream, int stride) {
  const float one = 1;
  cublasSetStream(handle, stream);
  return cublasGemmEx_64(handle, CUBLAS_OP_N, CUBLAS_OP_N, 4, 2, 2, &one, g.memory, CUDA_R_32F,
                         stride, g.memory, CUDA_R_32F, 2, &one, g.other, CUDA_R_32F, 4,
                         CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

TEST(Rules, CublasIsColumnMajorAndWantsAHandleForEachStream) {
  EXPECT_THAT_IN_A_CHILD(
      WITH_GPU(cublasHandle_t handle = nullptr; cublasCreate(&handle);
               return square(g, handle, g.first, 2) == CUBLAS_STATUS_INVALID_VALUE));
  EXPECT_BREACH(WITH_GPU(cublasHandle_t handle = nullptr; cublasCreate(&handle);
                         square(g, handle, g.first, 4); square(g, handle, g.second, 4)),
                "two streams");
}

struct Comm {
  explicit Comm(int ranks = 1, int blocking = 0) {
    api.get_unique_id(&id);
    nccl::Config config{.blocking = blocking};
    for (int rank = 0; rank < ranks; ++rank) api.init(&handle, ranks, id, rank, &config);
    state = settle();
  }

  [[nodiscard]] nccl::Result settle() const {
    nccl::Result result = nccl::kInProgress;
    while (result == nccl::kInProgress) api.get_async_error(handle, &result);
    return result;
  }

  void sum(const Gpu& g) const {
    api.all_reduce(g.other, g.other, 1, nccl::kU8, nccl::kSum, handle, g.first);
  }
  void abort(int device) const {
    std::thread([&] { cudaSetDevice(device), api.abort(handle); }).join();
  }

  const nccl::Api api{"libnccl.so.2"};
  nccl::Id id{};
  nccl::Comm handle = nullptr;
  nccl::Result state;
};

TEST(Rules, NcclWantsOneRankForEachDevice) { EXPECT_THAT_IN_A_CHILD(Comm(2).state == 5); }

TEST(Rules, NcclMustNotBlock) { EXPECT_BREACH(Comm(1, 1), "blocking"); }

TEST(Rules, NcclMustBeCalledFromOneThread) {
  EXPECT_BREACH(WITH_GPU(const Comm comm; std::thread([&] { comm.sum(g); }).join()),
                "second thread");
}

TEST(Rules, LibrariesMustNotBeCalledAfterTheirExitHandlers) {
  static cublasHandle_t handle = nullptr;
  static const Comm* comm = nullptr;
  EXPECT_BREACH((std::atexit([] { cublasDestroy(handle); }), cublasCreate(&handle), std::exit(0)),
                "cuBLAS was called after");
  EXPECT_BREACH(
      (std::atexit([] { comm->api.finalize(comm->handle); }), comm = new Comm, std::exit(0)),
      "NCCL was called after");
}

TEST(Rules, ACallInProgressMustBePolledFirst) {
  EXPECT_BREACH(WITH_GPU(Comm().sum(g); cudaEventRecord(g.event, g.first)),
                "stream was used while");
  EXPECT_BREACH(WITH_GPU(const Comm comm; comm.sum(g); comm.sum(g)), "earlier call");
}

TEST(Rules, KernelsMustBeLoadedBeforeACollectiveRuns) {
  EXPECT_BREACH(WITH_GPU(sim::set("nccl_hangs", 1); const Comm comm; comm.sum(g);
                         std::ignore = comm.settle(); g.write(g.second)),
                "loaded while a collective");
}

TEST(Rules, AnAbortComesFromAThreadThatCannotBeStuckAndIsFinal) {
  EXPECT_BREACH(WITH_GPU(const Comm comm; comm.sum(g); comm.api.abort(comm.handle)),
                "also calls the runtime");
  EXPECT_BREACH(WITH_GPU(const Comm comm; comm.abort(0); comm.sum(g)), "after it was aborted");
  EXPECT_BREACH(Comm().abort(1), "current device is 1");
}

}  // namespace
