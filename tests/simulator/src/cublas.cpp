// cuBLAS. Like the real one, it is column-major, and its bits depend on the pointers' alignment.
#include <cublas_v2.h>

#include <bit>

#include <lockstep/plugin/types.hpp>

#include "simulator.hpp"

// NOLINTBEGIN(readability-identifier-naming)
struct cublasContext {
  int device = sim::current_device();
  cudaStream_t stream = nullptr;
  bool is_used = false;
  void* workspace = nullptr;
};

namespace {

using std::int64_t;

cublasStatus_t status_of(sim::Status status) {
  return status == sim::kSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

struct Operand {
  const void* data;
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  bool flipped;

  [[nodiscard]] bool is_valid() const {
    return stride >= std::max<int64_t>(1, flipped ? columns : rows);
  }

  [[nodiscard]] sim::Access access(bool writes) const {
    const int64_t span = ((flipped ? rows : columns) - 1) * stride + (flipped ? columns : rows);
    return {data, span * (type == CUDA_R_32F ? sizeof(float) : 2), writes};
  }

  [[nodiscard]] float at(const void* values, int64_t place) const {
    namespace plugin = lockstep::plugin;
    if (type == CUDA_R_32F) return static_cast<const float*>(values)[place];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(values)[place];
    return type == CUDA_R_16F ? plugin::convert<float>(plugin::Half{bits})
                              : plugin::convert<float>(plugin::BFloat16{bits});
  }

  [[nodiscard]] std::vector<float> dense(bool tf32) const {
    const auto* values = sim::on_device<float>(data);
    const std::uint32_t kept = tf32 ? 0xFFFFE000U : ~0U;
    std::vector<float> result(rows * columns);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        const float value = at(values, flipped ? row * stride + column : column * stride + row);
        result[column * rows + row] =
            std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & kept);
      }
    }
    return result;
  }
};

void multiply(const Operand& c, const Operand& a, const Operand& b, float alpha, float beta,
              bool tf32) {
  const std::vector<float> left = a.dense(tf32);
  const std::vector<float> right = b.dense(tf32);
  const bool aligned =
      (reinterpret_cast<std::uintptr_t>(a.data) | reinterpret_cast<std::uintptr_t>(b.data)) % 16 ==
      0;
  for (int64_t column = 0; column < c.columns; ++column) {
    std::vector<float> sums(c.rows);
    for (int64_t step = 0; step < b.rows; ++step) {
      const int64_t k = aligned ? step : b.rows - 1 - step;
      const float factor = right[column * b.rows + k];
      for (int64_t row = 0; row < c.rows; ++row) sums[row] += left[k * c.rows + row] * factor;
    }
    float* out = sim::on_device<float>(c.data) + column * c.stride;
    for (int64_t row = 0; row < c.rows; ++row)
      out[row] = alpha * sums[row] + (beta != 0 ? beta * out[row] : 0);
  }
}

}  // namespace

const char* cublasGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "CUBLAS_STATUS_INVALID_VALUE" : "simulated error";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return status_of(sim::call([&] {
    *handle = new cublasContext;
    return sim::kSuccess;
  }));
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  sim::check_not_unloaded("cuBLAS");
  delete handle;
  return status_of(sim::call([] { return sim::kSuccess; }));
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  if (handle->is_used && handle->stream != stream)
    sim::breach("one cuBLAS handle serves two streams");
  handle->stream = stream;
  handle->workspace = nullptr;  // As the real one does.
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t /*bytes*/) {
  handle->workspace = workspace;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t flip_a,
                               cublasOperation_t flip_b, int64_t m, int64_t n, int64_t k,
                               const void* alpha, const void* a, cudaDataType a_type, int64_t lda,
                               const void* b, cudaDataType b_type, int64_t ldb, const void* beta,
                               void* c, cudaDataType c_type, int64_t ldc,
                               cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  const Operand left{a, a_type, m, k, lda, flip_a == CUBLAS_OP_T};
  const Operand right{b, b_type, k, n, ldb, flip_b == CUBLAS_OP_T};
  const Operand result{c, c_type, m, n, ldc, false};
  if (a_type != b_type || c_type != CUDA_R_32F) return CUBLAS_STATUS_INVALID_VALUE;
  if (!left.is_valid() || !right.is_valid() || !result.is_valid())
    return CUBLAS_STATUS_INVALID_VALUE;
  return status_of(sim::call([&] {
    sim::check_current(handle->device, "a cuBLAS handle");
    sim::check_current(sim::device_of(handle->stream), "cuBLAS's stream");
    handle->is_used = true;
    std::vector accesses{left.access(false), right.access(false), result.access(true)};
    if (handle->workspace != nullptr) accesses.push_back({handle->workspace, 0, true});
    sim::enqueue(
        handle->stream, accesses,
        [=, factor = *static_cast<const float*>(alpha), keep = *static_cast<const float*>(beta),
         tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32] {
          multiply(result, left, right, factor, keep, tf32);
        });
    return sim::kSuccess;
  }));
}
// NOLINTEND(readability-identifier-naming)
