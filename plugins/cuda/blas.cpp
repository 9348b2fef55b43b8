// The matrix product on cuBLAS, for those who choose it.
#include <cublas_v2.h>

#include <atomic>
#include <cstdlib>

#include "kernels/operations.hpp"

namespace lockstep::gpu {
namespace {

constexpr std::size_t kWorkspaceBytes = std::size_t{32} << 20U;

std::atomic<bool> exiting{false};

void check_blas(cudaStream_t stream, cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  // cuBLAS has a runtime of its own, so a lost device shows in ours only at a call that touches it.
  if (const Status state = cudaStreamQuery(stream); state != cudaErrorNotReady)
    check(state, action);
  throw plugin::Error(status == CUBLAS_STATUS_ALLOC_FAILED ? LKS_OUT_OF_MEMORY : LKS_FAILED,
                      std::string(action) + ": " + cublasGetStatusName(status));
}

}  // namespace

// cuBLAS is column-major, so it is asked for the transpose: c^T = B^T A^T.
void vendor::Blas::multiply(lks_type type, float* c, const void* a, const void* b, int64_t m,
                            int64_t n, int64_t k, bool flip_a, bool flip_b) const {
  const float one = 1;
  const float zero = 0;
  const cudaDataType inputs = type == LKS_F32   ? CUDA_R_32F
                              : type == LKS_F16 ? CUDA_R_16F
                                                : CUDA_R_16BF;
  check_blas(
      stream_,
      cublasGemmEx_64(
          handle_.get(), flip_b ? CUBLAS_OP_T : CUBLAS_OP_N, flip_a ? CUBLAS_OP_T : CUBLAS_OP_N, n,
          m, k, &one, b, inputs, flip_b ? k : n, a, inputs, flip_a ? m : k, &zero, c, CUDA_R_32F, n,
          type == LKS_F32 && allows_tf32_ ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
          CUBLAS_GEMM_DEFAULT),
      "cuBLAS cannot multiply");
}

vendor::Blas::Blas(const plugin::Host& host, cudaStream_t stream)
    : stream_(stream), allows_tf32_(host.option(kTf32.name) == "true") {
  cublasHandle_t handle = nullptr;
  check_blas(stream, cublasCreate(&handle), "cannot start cuBLAS");
  handle_.reset(handle, [](cublasHandle_t used) {
    if (!exiting) cublasDestroy(used);
  });
  const char* action = "cannot set up cuBLAS";
  check_blas(stream, cublasSetStream(handle, stream), action);

  // cuBLAS repeats its bits only if each stream has a workspace of its own. The matrices after it
  // serve to load cuBLAS's kernels now, as far as that can be done without the real shapes.
  constexpr int64_t kEdge = 64;
  constexpr std::size_t kMatrixBytes = kEdge * kEdge * sizeof(float);
  void* memory = nullptr;
  check(cudaMalloc(&memory, kWorkspaceBytes + 2 * kMatrixBytes), action);
  workspace_.reset(memory);
  check_blas(stream, cublasSetWorkspace(handle, memory, kWorkspaceBytes), action);
  auto* matrices = reinterpret_cast<float*>(static_cast<std::byte*>(memory) + kWorkspaceBytes);
  check(cudaMemsetAsync(matrices, 0, kMatrixBytes, stream), action);
  for (const int flips : {0, 1, 2}) {
    multiply(LKS_F32, matrices + kEdge * kEdge, matrices, matrices, kEdge, kEdge, kEdge, flips == 1,
             flips == 2);
  }
  check(cudaStreamSynchronize(stream), action);

  // Only now, so that it runs before the exit handlers of cuBLAS, which cannot be called after
  // them.
  [[maybe_unused]] static const int kRegistered = std::atexit([] { exiting = true; });
}

}  // namespace lockstep::gpu
