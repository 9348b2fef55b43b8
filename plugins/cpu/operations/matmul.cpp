// The matrix product, as oneDNN's sgemm on tiles, but for thin ones.
//
// sgemm's bits change with its number of OpenMP threads. So each call has one, and the kernel's
// pool works on tiles of the result whose bounds follow from the shapes alone.
#include <dnnl.h>
#include <dnnl_debug.h>
#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <vector>

#include "operations/onednn.hpp"
#include "operations/operations.hpp"
#include "operations/thin_matmul.hpp"

namespace lockstep::cpu {
namespace {

// What sgemm needs of a thread, which may be the user's: one OpenMP thread, and no signal.
// oneDNN 2.6's kernels for AVX2 corrupt memory if a handler runs on their stack.
class SgemmScope {
 public:
  SgemmScope() {
    omp_set_num_threads(1);
    sigset_t blocked{};
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &mask_);
  }
  SgemmScope(const SgemmScope&) = delete;
  SgemmScope& operator=(const SgemmScope&) = delete;
  ~SgemmScope() {
    pthread_sigmask(SIG_SETMASK, &mask_, nullptr);
    omp_set_num_threads(threads_);
  }

 private:
  int threads_ = omp_get_max_threads();
  sigset_t mask_{};
};

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

// The edge of equal tiles of at most `longest`, in whole cache lines.
constexpr int64_t even_edge(int64_t total, int64_t longest) {
  return divide_up(divide_up(total, divide_up(total, longest)), 16) * 16;
}

struct Tile {
  int64_t rows;
  int64_t columns;
};

// Each tile packs its operands anew, which costs little from an edge of 256 on. Tiles grow until
// one is worth a hand-over to another thread.
Tile tile_of(int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kEdge = 256;
  constexpr int64_t kLeastProducts = int64_t{1} << 23;
  constexpr int64_t kEnoughTiles = 16;
  const bool is_large = divide_up(m, 2 * kEdge) * divide_up(n, 2 * kEdge) >= kEnoughTiles;
  Tile tile{is_large ? 2 * kEdge : kEdge, kEdge};
  const auto is_small = [&] {
    return std::min(tile.rows, m) * std::min(tile.columns, n) < kLeastProducts / k;
  };
  while (is_small() && tile.columns < n) tile.columns *= 2;
  while (is_small() && tile.rows < m) tile.rows *= 2;
  return {even_edge(m, tile.rows), even_edge(n, tile.columns)};
}

// A tile's part of one operand.
struct Panel {
  const float* data;
  int64_t stride;
  int64_t width;    // Its rows in a, or its columns in b.
  bool is_k_major;  // The stride leads from one k to the next.

  // sgemm reads a tile's operands in place, and at such strides a few cache sets would get all
  // lines.
  [[nodiscard]] bool is_aliased() const { return is_k_major && stride % 128 == 0; }

  [[nodiscard]] Panel from(int64_t k) const {
    return {data + (is_k_major ? k * stride : k), stride, width, is_k_major};
  }

  [[nodiscard]] Panel copied(int64_t depth, std::vector<float>& room) const {
    const int64_t padded = (divide_up(width, 16) | 1) * 16;
    room.resize(depth * padded + 16);
    float* start =
        room.data() + (-reinterpret_cast<std::uintptr_t>(room.data()) / sizeof(float)) % 16;
    for (int64_t k = 0; k < depth; ++k) std::copy_n(data + k * stride, width, start + k * padded);
    return {start, padded, width, true};
  }
};

void multiply(float* c, int64_t stride, Panel a, Panel b, int64_t k) {
  if (!a.is_k_major && !b.is_k_major &&
      multiply_thin(c, stride, a.data, b.data, a.width, b.width, k))
    return;
  constexpr int64_t kSlab = 256;
  constexpr int64_t kLeastReuse = 64;
  const bool copies_a = a.is_aliased() && std::min(b.width, k) >= kLeastReuse;
  const bool copies_b = b.is_aliased() && std::min(a.width, k) >= kLeastReuse;
  std::array<std::vector<float>, 2> room;
  const SgemmScope scope;
  for (int64_t done = 0, depth = 0; done < k; done += depth) {
    depth = copies_a || copies_b ? std::min(kSlab, k - done) : k;
    const Panel left = copies_a ? a.from(done).copied(depth, room[0]) : a.from(done);
    const Panel right = copies_b ? b.from(done).copied(depth, room[1]) : b.from(done);
    const dnnl_status_t status =
        dnnl_sgemm(a.is_k_major ? 'T' : 'N', b.is_k_major ? 'N' : 'T', a.width, b.width, depth, 1,
                   left.data, left.stride, right.data, right.stride, done == 0 ? 0 : 1, c, stride);
    if (status == dnnl_success) continue;
    throw plugin::Error(status == dnnl_out_of_memory ? LKS_OUT_OF_MEMORY : LKS_FAILED,
                        fmt::format("oneDNN's sgemm returned {}", dnnl_status2str(status)));
  }
}

void matmul(Stream& stream, lks_type /*type*/, Pointer c, Pointer a, Pointer b, int64_t m,
            int64_t n, int64_t k, int64_t transpose_a, int64_t transpose_b) {
  if (m == 0 || n == 0 || k == 0) {
    std::fill_n(c.as<float>(), m * n, 0.0F);
    return;
  }
  prepare_onednn();
  const Tile tile = tile_of(m, n, k);
  const int64_t across = divide_up(n, tile.columns);
  const auto panel = [k](Pointer whole, int64_t total, int64_t first, int64_t most,
                         bool is_k_major) {
    return Panel{whole.as<float>() + (is_k_major ? first : first * k), is_k_major ? total : k,
                 std::min(most, total - first), is_k_major};
  };
  stream.host().parallel_for(divide_up(m, tile.rows) * across, [&](std::uint64_t index) {
    const int64_t row = static_cast<int64_t>(index) / across * tile.rows;
    const int64_t column = static_cast<int64_t>(index) % across * tile.columns;
    multiply(c.as<float>() + row * n + column, n, panel(a, m, row, tile.rows, transpose_a != 0),
             panel(b, n, column, tile.columns, transpose_b == 0), k);
  });
}

}  // namespace

OperationList matmul_operations() {
  static constexpr std::array kList{operation<matmul>(LKS_OP_MATMUL, kF32)};
  return kList;
}

}  // namespace lockstep::cpu
