// The matrix product, as oneDNN's sgemm on tiles.
//
// sgemm's bits change with its number of OpenMP threads. So each call has one, and the kernel's
// pool works on tiles of the result whose bounds follow from the shapes alone.
#include <dnnl.h>
#include <dnnl_debug.h>
#include <fmt/core.h>
#include <omp.h>

#include <algorithm>
#include <array>

#include "operations/onednn.hpp"
#include "operations/operations.hpp"

namespace lockstep::cpu {
namespace {

// The setting belongs to the thread, which may be the user's.
class SingleThreaded {
 public:
  SingleThreaded() { omp_set_num_threads(1); }
  SingleThreaded(const SingleThreaded&) = delete;
  SingleThreaded& operator=(const SingleThreaded&) = delete;
  ~SingleThreaded() { omp_set_num_threads(threads_); }

 private:
  int threads_ = omp_get_max_threads();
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
  Tile tile{kEdge, kEdge};
  const auto is_small = [&] {
    return std::min(tile.rows, m) * std::min(tile.columns, n) < kLeastProducts / k;
  };
  while (is_small() && tile.columns < n) tile.columns *= 2;
  while (is_small() && tile.rows < m) tile.rows *= 2;
  return {even_edge(m, tile.rows), even_edge(n, tile.columns)};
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
  stream.host().parallel_for(divide_up(m, tile.rows) * across, [&](std::uint64_t index) {
    const int64_t row = static_cast<int64_t>(index) / across * tile.rows;
    const int64_t column = static_cast<int64_t>(index) % across * tile.columns;
    const SingleThreaded single;
    const dnnl_status_t status =
        dnnl_sgemm(transpose_a != 0 ? 'T' : 'N', transpose_b != 0 ? 'T' : 'N',
                   std::min(tile.rows, m - row), std::min(tile.columns, n - column), k, 1,
                   a.as<float>() + (transpose_a != 0 ? row : row * k), transpose_a != 0 ? m : k,
                   b.as<float>() + (transpose_b != 0 ? column * k : column),
                   transpose_b != 0 ? k : n, 0, c.as<float>() + row * n + column, n);
    if (status == dnnl_success) return;
    throw plugin::Error(status == dnnl_out_of_memory ? LKS_OUT_OF_MEMORY : LKS_FAILED,
                        fmt::format("oneDNN's sgemm returned {}", dnnl_status2str(status)));
  });
}

}  // namespace

OperationList matmul_operations() {
  static constexpr std::array kList{operation<matmul>(LKS_OP_MATMUL, kF32)};
  return kList;
}

}  // namespace lockstep::cpu
