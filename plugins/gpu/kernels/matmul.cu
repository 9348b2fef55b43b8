// The matrix product. Each element is one chain in the order of k, so any tile gives the same bits.
//
// A block of 16 by 16 threads makes a square tile of the result. While it multiplies one slice of
// the operands in shared memory, the next is on its way there through registers.
#include <cmath>

#include "kernels/launch.cuh"

namespace lockstep::gpu {
namespace {

constexpr int kAcross = 16;   // Threads along an edge.
constexpr int kUnrolled = 8;  // Steps along k.
static_assert(kAcross * kAcross == kThreads);

// How an operand lies: as [k][row], as [row][k], or as the launch says. Only the largest tile gains
// by a kernel for each.
enum class Order : std::uint8_t { k_major, row_major, either };

// NOLINTBEGIN(*-avoid-c-arrays): shared memory and registers.
struct alignas(16) Four {
  float values[4];
};

// A thread's part of a slice of Rows by Depth values.
template <int Rows, int Depth>
class Slice {
 public:
  using Shared = float[Depth][Rows + 4];  // The padding spreads a column over the banks.

  // What lies beyond the operand's bounds is `padding`.
  template <class T>
  __device__ void read(const T* operand, bool is_k_major, int64_t rows, int64_t k, int64_t row,
                       int64_t depth, float padding) {
    const int64_t stride = is_k_major ? rows : k;
    const T* start = operand + (is_k_major ? depth * rows + row : row * k + depth);
    const int64_t majors = is_k_major ? k - depth : rows - row;
    const int64_t minors = is_k_major ? rows - row : k - depth;
    const bool is_whole = std::is_same_v<T, float> && row + Rows <= rows && depth + Depth <= k &&
                          stride % 4 == 0 &&
                          reinterpret_cast<std::uintptr_t>(operand) % alignof(Four) == 0;
    LOCKSTEP_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int major = major_of(i, is_k_major);
      const int minor = minor_of(i, is_k_major);
      const T* at = start + major * stride + minor;
      const auto one = [&](int j) {
        return major < majors && minor + j < minors ? plugin::convert<float>(at[j]) : padding;
      };
      held_[i] =
          is_whole ? *reinterpret_cast<const Four*>(at) : Four{{one(0), one(1), one(2), one(3)}};
    }
  }

  __device__ void write(Shared& to, bool is_k_major) const {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int major = major_of(i, is_k_major);
      const int minor = minor_of(i, is_k_major);
      LOCKSTEP_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (is_k_major) to[major][minor + j] = held_[i].values[j];
        if (!is_k_major) to[minor + j][major] = held_[i].values[j];
      }
    }
  }

 private:
  static constexpr int kEach = Rows * Depth / 4 / kThreads;

  // Neighbouring threads read neighbouring addresses, whichever way the operand lies.
  static __device__ int major_of(int i, bool is_k_major) {
    const unsigned first = 4 * (threadIdx.x + i * kThreads);
    return static_cast<int>(is_k_major ? first / Rows : first / Depth);
  }
  static __device__ int minor_of(int i, bool is_k_major) {
    const unsigned first = 4 * (threadIdx.x + i * kThreads);
    return static_cast<int>(is_k_major ? first % Rows : first % Depth);
  }

  Four held_[kEach];
};

struct Sizes {
  int64_t m;
  int64_t n;
  int64_t k;
};

// Each thread has Each by Each elements, in runs of up to four, which it reads as one.
template <class T, int Each, int Depth, Order OfA, Order OfB>
__global__ void LOCKSTEP_TWO_BLOCKS_OF(kThreads)
    matmul_kernel(float* c, const T* a, const T* b, Sizes sizes, bool flip_a, bool flip_b) {
  constexpr int kEdge = kAcross * Each;
  constexpr int kInRun = Each < 4 ? Each : 4;
  using Operand = Slice<kEdge, Depth>;
  struct alignas(16) Slices {
    typename Operand::Shared left;   // NOLINT(readability-redundant-typename): for hipcc.
    typename Operand::Shared right;  // NOLINT(readability-redundant-typename)
  };
  __shared__ Slices slices[2];
  const bool a_is_k_major = OfA == Order::either ? flip_a : OfA == Order::k_major;
  const bool b_is_k_major = OfB == Order::either ? !flip_b : OfB == Order::k_major;
  // 32 neighbouring threads cover 4 by 8 places, and so share most of what they read.
  const int along = static_cast<int>(threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8);
  const int down = static_cast<int>(threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8);
  const auto place = [](int thread, int i) {
    return (i / kInRun * kAcross + thread) * kInRun + i % kInRun;
  };

  const int64_t tiles_across = divide_up(sizes.n, kEdge);
  int side = 0;
  for_each_tile(divide_up(sizes.m, kEdge) * tiles_across, [&](int64_t tile) {
    const int64_t top = tile / tiles_across * kEdge;
    const int64_t start = tile % tiles_across * kEdge;
    Operand of_a;
    Operand of_b;
    // Only a product of -0 leaves every sum as it was, a sum of -0 included.
    const auto read = [&](int64_t depth) {
      of_a.read(a, a_is_k_major, sizes.m, sizes.k, top, depth, -0.0F);
      of_b.read(b, b_is_k_major, sizes.n, sizes.k, start, depth, 0.0F);
    };
    float sums[Each][Each] = {};
    read(0);
    for (int64_t depth = 0; depth < sizes.k; depth += Depth, side ^= 1) {
      Slices& slice = slices[side];
      of_a.write(slice.left, a_is_k_major);
      of_b.write(slice.right, b_is_k_major);
      __syncthreads();
      if (depth + Depth < sizes.k) read(depth + Depth);
      const int steps =
          Depth > kUnrolled && sizes.k - depth < Depth ? static_cast<int>(sizes.k - depth) : Depth;
      for (int first = 0; first < steps; first += kUnrolled) {
        LOCKSTEP_UNROLL
        for (int step = 0; step < kUnrolled; ++step) {
          float left[Each];
          float right[Each];
          LOCKSTEP_UNROLL
          for (int i = 0; i < Each; ++i) {
            left[i] = slice.left[first + step][place(down, i)];
            right[i] = slice.right[first + step][place(along, i)];
          }
          LOCKSTEP_UNROLL
          for (int i = 0; i < Each * Each; ++i)
            sums[i / Each][i % Each] =
                fmaf(left[i / Each], right[i % Each], sums[i / Each][i % Each]);
        }
      }
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < Each * Each; ++i) {
      const int64_t row = top + place(down, i / Each);
      const int64_t column = start + place(along, i % Each);
      if (row < sizes.m && column < sizes.n)
        c[row * sizes.n + column] = canonical(sums[i / Each][i % Each]);
    }
  });
}
// NOLINTEND(*-avoid-c-arrays)

struct Product {
  Stream& stream;
  Pointer c;
  Pointer a;
  Pointer b;
  Sizes sizes;
  bool flip_a;
  bool flip_b;

  [[nodiscard]] int64_t tiles(int64_t each) const {
    return divide_up(sizes.m, kAcross * each) * divide_up(sizes.n, kAcross * each);
  }

  template <class T, int Each, int Depth, Order OfA = Order::either, Order OfB = Order::either>
  void run() const {
    launch_tiles<matmul_kernel<T, Each, Depth, OfA, OfB>>(stream, tiles(Each), c, a, b, sizes,
                                                          flip_a, flip_b);
  }

  template <Order OfA>
  void run_largest() const {
    flip_b ? run<float, 8, 8, OfA, Order::row_major>() : run<float, 8, 8, OfA, Order::k_major>();
  }
};

void matmul(Stream& stream, lks_type type, Pointer c, Pointer a, Pointer b, int64_t m, int64_t n,
            int64_t k, int64_t transpose_a, int64_t transpose_b) {
  if (m == 0 || n == 0 || k == 0) return fill(stream, LKS_F32, c, m * n, 0);
  const Product product{stream, c, a, b, {m, n, k}, transpose_a != 0, transpose_b != 0};
  if (const vendor::Blas* blas = stream.blas()) {
    const Scope scope(stream.context());
    return blas->multiply(type, c, a, b, m, n, k, product.flip_a, product.flip_b);
  }
  if (type == LKS_F16) return product.run<plugin::Half, 4, 32>();
  if (type == LKS_BF16) return product.run<plugin::BFloat16, 4, 32>();

  // The largest tile that leaves about one for each multiprocessor of a large GPU.
  constexpr int64_t kEnoughTiles = 120;
  if (product.tiles(8) >= 2 * kEnoughTiles)
    return product.flip_a ? product.run_largest<Order::k_major>()
                          : product.run_largest<Order::row_major>();
  if (product.tiles(4) >= kEnoughTiles) return product.run<float, 4, 32>();
  if (product.tiles(2) >= kEnoughTiles) return product.run<float, 2, 64>();
  product.run<float, 1, 128>();
}

}  // namespace

OperationList matmul_operations() {
  static constexpr std::array kList{operation<matmul>(LKS_OP_MATMUL, kF32),
                                    operation<matmul>(LKS_OP_MATMUL_MIXED, plugin::kHalves)};
  return kList;
}

}  // namespace lockstep::gpu
