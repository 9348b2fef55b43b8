// The matrix product, in tiles. Each result is one chain of fused multiply-adds, in the order of k.
#include "kernels/launch.cuh"

namespace lockstep::gpu {
namespace {

constexpr int kEdge = 64;  // Of a block's tile of the result.
constexpr int kDepth = 16;
constexpr int kAcross = 16;  // Threads along an edge.
constexpr int kEach = kEdge / kAcross;
static_assert(kAcross * kAcross == kThreads);

// NOLINTBEGIN(*-avoid-c-arrays): shared memory and registers.
using Panel = float[kDepth][kEdge + 1];  // The padding spreads a column over the banks.

// Copies panel[d][e] from element (first + e, depth + d) of an operand, or 0 beyond its bounds.
// Neighbouring threads read neighbouring addresses, whichever way the operand lies.
template <class T>
__device__ void load(Panel& panel, const T* operand, bool k_is_last, int64_t first, int64_t length,
                     int64_t depth, int64_t k) {
  for (int i = thread_in_block(); i < kDepth * kEdge; i += kThreads) {
    const int d = k_is_last ? i % kDepth : i / kEdge;
    const int e = k_is_last ? i / kDepth : i % kEdge;
    const int64_t place =
        k_is_last ? (first + e) * k + depth + d : (depth + d) * length + first + e;
    panel[d][e] =
        first + e < length && depth + d < k ? plugin::convert<float>(operand[place]) : 0.0F;
  }
}

template <class T>
__global__ void matmul_kernel(float* c, const T* a, const T* b, int64_t m, int64_t n, int64_t k,
                              bool flip_a, bool flip_b) {
  __shared__ Panel left;
  __shared__ Panel right;
  const int down = thread_in_block() / kAcross;
  const int along = thread_in_block() % kAcross;
  const int64_t tiles_across = divide_up(n, kEdge);
  for_each_tile(divide_up(m, kEdge) * tiles_across, [&](int64_t tile) {
    const int64_t top = tile / tiles_across * kEdge;
    const int64_t start = tile % tiles_across * kEdge;
    float sums[kEach][kEach] = {};
    for (int64_t depth = 0; depth < k; depth += kDepth) {
      load(left, a, !flip_a, top, m, depth, k);
      load(right, b, flip_b, start, n, depth, k);
      __syncthreads();
      for (int d = 0; d < kDepth; ++d) {
        for (int i = 0; i < kEach; ++i) {
          for (int j = 0; j < kEach; ++j) {
            sums[i][j] =
                fmaf(left[d][down + i * kAcross], right[d][along + j * kAcross], sums[i][j]);
          }
        }
      }
      __syncthreads();
    }
    for (int i = 0; i < kEach; ++i) {
      for (int j = 0; j < kEach; ++j) {
        const int64_t row = top + down + int64_t{i} * kAcross;
        const int64_t column = start + along + int64_t{j} * kAcross;
        if (row < m && column < n) c[row * n + column] = sums[i][j];
      }
    }
  });
}
// NOLINTEND(*-avoid-c-arrays)

void matmul(Stream& stream, lks_type type, Pointer c, Pointer a, Pointer b, int64_t m, int64_t n,
            int64_t k, int64_t transpose_a, int64_t transpose_b) {
  const auto run = [&]<class T>(T) {
    launch_tiles<matmul_kernel<T>>(stream, divide_up(m, kEdge) * divide_up(n, kEdge), c, a, b, m, n,
                                   k, transpose_a != 0, transpose_b != 0);
  };
  if (type == LKS_F32) run(float{});
  if (type == LKS_F16) run(plugin::Half{});
  if (type == LKS_BF16) run(plugin::BFloat16{});
}

}  // namespace

OperationList matmul_operations() {
  static constexpr std::array kList{operation<matmul>(LKS_OP_MATMUL, kF32),
                                    operation<matmul>(LKS_OP_MATMUL_MIXED, plugin::kHalves)};
  return kList;
}

}  // namespace lockstep::gpu
