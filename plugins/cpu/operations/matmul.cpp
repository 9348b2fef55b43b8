// The matrix product. Each element is one chain in the order of k, so blocks, tiles and threads are
// chosen for speed alone.
//
// One operand is read in vectors. A block of it is packed into panels that stay in the second-level
// cache. The other is broadcast, mostly from where it lies. Where that saves packing, the two
// change places, and the transposed result is turned round afterwards.
#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/matmul.cpp"
#include <hwy/foreach_target.h>

#include "operations/matmul_tile-inl.hpp"
#include "operations/transpose-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kPackedFloats = kLanes >= 16 ? 128 << 10 : 64 << 10;  // About half of that cache.
constexpr int64_t kFewRows = 2 * int64_t{kTileRows};
constexpr int64_t kStripRows = 8 * int64_t{kTileRows};

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }
constexpr int64_t round_up(int64_t total, int64_t unit) { return divide_up(total, unit) * unit; }

// The size, in whole units, of equal parts of at most `longest`.
constexpr int64_t even_part(int64_t total, int64_t longest, int64_t unit) {
  return round_up(divide_up(total, divide_up(total, std::max(longest / unit, int64_t{1}) * unit)),
                  unit);
}

// The rows of A or the columns of B.
struct Operand {
  const float* data;
  int64_t width;   // How many there are.
  int64_t across;  // The strides to the next of them, and to the next k. One is 1.
  int64_t along;

  [[nodiscard]] Operand part(int64_t first, int64_t most, int64_t depth = 0) const {
    return {data + first * across + depth * along, std::min(most, width - first), across, along};
  }
};

// Copies to panels[width / Width][depth][Width]. The last panel's rows are only as long as whole
// vectors need, filled with zeros or copies.
template <int64_t Width>
void pack(float* panels, const Operand& from, int64_t depth) {
  const hn::ScalableTag<float> d;
  const int64_t whole = from.width / Width * Width;
  const int64_t rest = from.width - whole;
  const int64_t stride = round_up(rest, kLanes);
  float* last = panels + whole * depth;
  for (int64_t p = 0; rest % kLanes != 0 && p < depth; ++p)
    std::fill_n(last + (p + 1) * stride - kLanes, kLanes, 0.0F);
  if (from.across != 1) {
    for (int64_t first = 0; first < from.width; first += Width) {
      transpose(panels + first * depth, first < whole ? Width : stride,
                from.data + first * from.across, from.across, std::min(Width, from.width - first),
                depth, true);
    }
    return;
  }
  constexpr int64_t kAhead = 8;
  for (int64_t p = 0; p < depth; ++p) {
    const float* row = from.data + p * from.along;
    for (int64_t first = 0; first < whole; first += Width) {
      for (int64_t i = 0; i < Width; i += static_cast<int64_t>(hn::Lanes(d))) {
        if (i % 16 == 0) __builtin_prefetch(row + kAhead * from.along + first + i);
        hn::StoreU(hn::LoadU(d, row + first + i), d, panels + first * depth + p * Width + i);
      }
    }
    for_lanes<float>(0, rest, [=](auto tag, int64_t i) {
      hn::StoreU(hn::LoadU(tag, row + whole + i), tag, last + p * stride + i);
    });
  }
}

struct Product {
  Operand broadcast;
  Operand vectors;
  int64_t k;  // Of each shard.
  int64_t shards;
  float* c;  // c[broadcast][vectors], or the transpose.
  int64_t stride;
  bool is_transposed;
  bool is_large = false;  // So that neither it nor `broadcast` is likely to be in the cache.
  int64_t deepest = 0;    // Of a block, along k.

  // About the cycles that an element of k costs, to choose which operand is read in vectors.
  [[nodiscard]] double cost() const {
    constexpr double kTransposing = 0.2;
    const auto rows = static_cast<double>(broadcast.width);
    const auto columns = static_cast<double>(vectors.width);
    return rows * static_cast<double>(divide_up(vectors.width, kLanes)) / 2 +
           (vectors.across != 1 ? kTransposing * columns : 0) +
           (is_transposed ? kTransposing * rows * columns / static_cast<double>(k * shards) : 0);
  }
};

// A tile whose rows in c end within a vector.
void multiply_at_edge(Tile tile, int64_t rows, int64_t columns) {
  std::array<float, kTileRows * kTileColumns> whole{};
  float* c = std::exchange(tile.c, whole.data());
  const int64_t stride = std::exchange(tile.c_row, kTileColumns);
  for (int64_t row = 0; tile.goes_on && row < rows; ++row)
    std::copy_n(c + row * stride, columns, &whole[row * kTileColumns]);
  multiply(tile, rows, divide_up(columns, kLanes));
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(&whole[row * kTileColumns], columns, c + row * stride);
}

// The operand that is read in vectors, as tiles find it.
struct Panels {
  const float* first;
  int64_t step;  // From one whole panel to the next.
  int64_t along;
  int64_t count;      // Of whole ones.
  const float* last;  // Packed, for the remaining columns.
  int64_t rest;
};

// A few rows would not pay for packing what lies in vectors already.
Panels panels_of(const Operand& vectors, int64_t depth, int64_t rows, float* room) {
  const int64_t count = vectors.width / kTileColumns;
  const int64_t whole = count * kTileColumns;
  const bool is_aligned =
      vectors.along % 16 == 0 && reinterpret_cast<std::uintptr_t>(vectors.data) % 64 == 0;
  const bool fits_cache =
      is_aligned && depth * vectors.along <= 8192 && depth * vectors.width <= 8192;
  if (vectors.across != 1 || (rows > kFewRows && !fits_cache)) {
    pack<kTileColumns>(room, vectors, depth);
    return {room,  kTileColumns * depth, kTileColumns,
            count, room + whole * depth, vectors.width - whole};
  }
  pack<kTileColumns>(room, vectors.part(whole, kTileColumns), depth);
  return {vectors.data, kTileColumns, vectors.along, count, room, vectors.width - whole};
}

// A row of tiles. ahead(i) is what the i-th should fetch.
template <class Ahead>
void multiply_across(Tile tile, int64_t rows, const Panels& panels, bool is_padded,
                     const Ahead& ahead) {
  const bool fetches_c = tile.next_c != nullptr;
  const float* below = tile.c + kTileRows * tile.c_row;
  tile.b = panels.first;
  tile.b_depth = panels.along;
  for (int64_t i = 0; i < panels.count; ++i, tile.b += panels.step, tile.c += kTileColumns) {
    if (fetches_c)
      tile.next_c = i + 1 < panels.count || panels.rest > 0 ? tile.c + kTileColumns : below;
    tile.ahead = ahead(i);
    multiply(tile, rows, kTileVectors);
  }
  if (panels.rest == 0) return;
  tile.b = panels.last;
  tile.b_depth = round_up(panels.rest, kLanes);
  if (fetches_c) tile.next_c = below;
  tile.ahead = ahead(panels.count);
  is_padded || panels.rest % kLanes == 0 ? multiply(tile, rows, tile.b_depth / kLanes)
                                         : multiply_at_edge(tile, rows, panels.rest);
}

void multiply_block(const Product& block, WorkspacePool& pool) {
  const int64_t rows = block.broadcast.width;
  const int64_t columns = block.vectors.width;
  const int64_t padded = round_up(columns, kLanes);
  const int64_t deepest = block.deepest;
  // At a stride of many cache lines, few of the cache's sets would get all that a tile reads.
  const bool packs_strips =
      block.broadcast.along > kStripRows && deepest >= 192 && columns > kTileColumns;

  Workspace workspace(pool, deepest * (padded + (packs_strips ? kStripRows : 0)) +
                                (block.is_transposed ? rows * padded : 0));
  float* const room = workspace.take(deepest * padded);
  float* const strip = workspace.take(packs_strips ? deepest * kStripRows : 0);
  float* const c = block.is_transposed ? workspace.take(rows * padded) : block.c;
  const int64_t stride = block.is_transposed ? padded : block.stride;

  for (int64_t done = 0; done < block.k * block.shards; done += deepest) {
    const int64_t depth = std::min(deepest, block.k * block.shards - done);
    const int64_t of_shard = block.shards > 1 ? block.k : depth;
    const Panels panels = panels_of(block.vectors.part(0, columns, done), depth, rows, room);
    for (int64_t top = 0; top < rows; top += kStripRows) {
      const Operand source = block.broadcast.part(top, kStripRows, done);
      Operand left = source;
      if (packs_strips) {
        pack<kStripRows>(strip, left, depth);
        left = {strip, left.width, 1, round_up(left.width, kLanes)};
      }
      for (int64_t row = 0; row < left.width; row += kTileRows) {
        const Operand a = left.part(row, kTileRows);
        // The next rows. Or else the next strip, of which three tiles fetch one line for each k.
        const auto ahead = [&](int64_t column) {
          if (!block.is_large) return Lines{};
          if (source.along == 1)
            return Lines{a.data + kTileRows * a.across, a.across, kPrefetchSteps};
          const int64_t turn = row / kTileRows * panels.count + column;
          if (!packs_strips || turn >= 12) return Lines{};
          return Lines{
              source.data + kStripRows + turn / 3 * 16 + turn % 3 * (depth / 3) * source.along,
              source.along, kTileRows * source.along};
        };
        const Tile tile{.a = a.data,
                        .a_row = a.across,
                        .a_depth = a.along,
                        .c = c + (top + row) * stride,
                        .c_row = stride,
                        .depth = of_shard,
                        .shards = block.shards,
                        .goes_on = done > 0,
                        .next_c = block.is_large ? c : nullptr};
        multiply_across(tile, a.width, panels, block.is_transposed, ahead);
      }
    }
  }
  if (block.is_transposed) transpose(block.c, block.stride, c, stride, rows, columns, false);
}

void multiply_in_blocks(Stream& stream, Product whole) {
  constexpr int64_t kLeastProducts = 3 << 19;  // That pay for a hand-over to another thread.
  constexpr int64_t kEnoughBlocks = 16;
  constexpr int64_t kLeastRows = 64;  // That pay for packing the other operand once more.
  const int64_t rows = whole.broadcast.width;
  const int64_t columns = whole.vectors.width;
  whole.is_large = rows * std::max(columns, whole.k * whole.shards) > kPackedFloats;
  // With few rows, a block is used too little to be worth more than the first-level cache.
  const bool is_thin = rows <= kFewRows;
  const int64_t packed = is_thin && whole.vectors.across != 1 ? 8 << 10 : kPackedFloats;
  const int64_t deepest = !is_thin
                              ? std::clamp<int64_t>(packed / round_up(columns, kLanes), 512, 1024)
                          : whole.vectors.across != 1 || columns <= 256 ? 128
                                                                        : 16;
  // Shards are taken whole, since only a chain can go on from a stored value.
  whole.deepest = whole.shards > 1 ? whole.k * whole.shards : even_part(whole.k, deepest, 1);
  const int64_t wanted = std::clamp<int64_t>(
      rows * columns / divide_up(kLeastProducts, whole.k * whole.shards), 1, kEnoughBlocks);
  const int64_t width = even_part(
      columns, std::min(packed / whole.deepest, round_up(divide_up(columns, wanted), kTileColumns)),
      kTileColumns);
  const int64_t across = divide_up(columns, width);
  int64_t tallest = std::max(kLeastRows, divide_up(rows, divide_up(wanted, across)));
  tallest = std::min(tallest, whole.is_transposed ? 1024 : int64_t{4096});
  const int64_t height = even_part(rows, round_up(tallest, kTileRows), kTileRows);
  stream.host().parallel_for(divide_up(rows, height) * across, [&](std::uint64_t index) {
    const int64_t row = static_cast<int64_t>(index) / across * height;
    const int64_t column = static_cast<int64_t>(index) % across * width;
    Product block = whole;
    block.broadcast = whole.broadcast.part(row, height);
    block.vectors = whole.vectors.part(column, width);
    block.c += whole.is_transposed ? column * whole.stride + row : row * whole.stride + column;
    multiply_block(block, stream.workspaces());
  });
}

void multiply_either_way(Stream& stream, Pointer c, const Operand& a, const Operand& b, int64_t k,
                         int64_t shards) {
  if (a.width == 0 || b.width == 0 || k == 0) {
    std::fill_n(c.as<float>(), a.width * b.width, 0.0F);
    return;
  }
  const Product plain{a, b, k, shards, c.as<float>(), b.width, false};
  const Product transposed{b, a, k, shards, c.as<float>(), b.width, true};
  multiply_in_blocks(stream, transposed.cost() < plain.cost() ? transposed : plain);
}

Operand operand_of(Pointer matrix, int64_t width, int64_t k, bool is_k_major) {
  return {matrix.as<float>(), width, is_k_major ? 1 : k, is_k_major ? width : 1};
}

void matmul(Stream& stream, lks_type /*type*/, Pointer c, Pointer a, Pointer b, int64_t m,
            int64_t n, int64_t k, int64_t transpose_a, int64_t transpose_b) {
  multiply_either_way(stream, c, operand_of(a, m, k, transpose_a != 0),
                      operand_of(b, n, k, transpose_b == 0), k, 1);
}

void matmul_shards(Stream& stream, lks_type /*type*/, Pointer c, Pointer a, Pointer b, int64_t m,
                   int64_t n, int64_t k, int64_t shards) {
  multiply_either_way(stream, c, operand_of(a, m, k, true), operand_of(b, n, k, true), k, shards);
}

OperationList list() {
  static constexpr std::array kList{operation<matmul>(LKS_OP_MATMUL, kF32),
                                    operation<matmul_shards>(LKS_OP_MATMUL_SHARDS, kF32)};
  return kList;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

OperationList matmul_operations(Isa isa) { return LOCKSTEP_CPU_VERSION(list, isa)(); }

}  // namespace lockstep::cpu
#endif
