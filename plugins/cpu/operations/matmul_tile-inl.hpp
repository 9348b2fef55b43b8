// The innermost part of a matrix product: a tile of the result, whose chains stay in registers.
#if defined(LOCKSTEP_CPU_MATMUL_TILE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_MATMUL_TILE_INL
#undef LOCKSTEP_CPU_MATMUL_TILE_INL
#else
#define LOCKSTEP_CPU_MATMUL_TILE_INL
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

inline constexpr int kTileRows = 6;

inline constexpr int64_t kPrefetchSteps = 16;

// What later tiles will need of a. For each kPrefetchSteps along k, a tile fetches kTileRows cache
// lines that lie `row` apart, and moves on by `step`.
struct Lines {
  const float* first;  // Null for none.
  int64_t row;
  int64_t step;
};

// c[row][column] = a[row][p] b[p][column]. b's rows and c's hold whole vectors.
struct Tile {
  const float* a;
  int64_t a_row;  // The strides of the operands.
  int64_t a_depth;
  const float* b = nullptr;
  int64_t b_depth = 0;
  float* c;
  int64_t c_row;
  int64_t depth;  // Of each shard.
  int64_t
      shards;    // They follow each other along p. Their chains are added in the order of lks.sum.
  bool goes_on;  // The chains start from what c holds. Only with one shard.
  const float* next_c;  // To fetch, unless null.
  Lines ahead{};
};

// Partial sums of shards are kept like the digits of a binary counter. This many of them are
// added to a shard's result, which then takes their place.
HWY_INLINE int carries_of(int64_t shard, int64_t shards) {
  const auto bits = static_cast<std::uint64_t>(shard);
  return shard + 1 == shards ? std::popcount(bits) : std::countr_one(bits);
}

inline constexpr int kMostPartials = 32;

HWY_NOINLINE inline void replace_nans(const Tile& tile, int64_t rows, int64_t columns) {
  for (float* row = tile.c; rows-- > 0; row += tile.c_row)
    std::transform(row, row + columns, row, plugin::canonical<float>);
}

// NOLINTBEGIN(*-avoid-c-arrays): registers.
#if HWY_NATIVE_FMA && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128

inline constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<float>()));
inline constexpr int kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;  // For 16 or 32 registers.

template <int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const Tile& given) {
  const hn::ScalableTag<float> d;
  const Tile tile = given;
  const auto for_each = [](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) body(i, i / Vectors, i % Vectors * kLanes);
  };
  hn::Vec<decltype(d)> sums[Rows * Vectors];
  HWY_ALIGN float partials[kMostPartials][Rows * Vectors * kLanes];
  int kept = 0;
  const float* a = tile.a;
  const float* b = tile.b;
  const float* ahead = tile.ahead.first;
  if (tile.next_c != nullptr) {
    for_each([&](int, int row, int64_t lane) {
      if (lane % 16 == 0) __builtin_prefetch(tile.next_c + row * tile.c_row + lane, 1);
    });
  }
  for (int64_t shard = 0;; ++shard) {
    for_each([&](int i, int, int64_t) { sums[i] = hn::Zero(d); });
    if (tile.goes_on) {
      for_each([&](int i, int row, int64_t lane) {
        sums[i] = hn::LoadU(d, tile.c + row * tile.c_row + lane);
      });
    }
    const int64_t between_fetches = ahead != nullptr ? kPrefetchSteps : tile.depth;
    for (int64_t left = tile.depth; left > 0; left -= between_fetches, ahead += tile.ahead.step) {
#pragma GCC unroll 6
      for (int row = 0; row < kTileRows; ++row) {
        if (ahead != nullptr) __builtin_prefetch(ahead + row * tile.ahead.row, 0, 2);
      }
      for (int64_t steps = std::min(left, between_fetches); steps > 0;
           --steps, a += tile.a_depth, b += tile.b_depth) {
        for_each([&](int i, int row, int64_t lane) {
          sums[i] = hn::MulAdd(hn::Set(d, a[row * tile.a_row]), hn::LoadU(d, b + lane), sums[i]);
        });
      }
    }
    for (int carries = carries_of(shard, tile.shards); carries > 0; --carries) {
      const float* earlier = partials[--kept];
      for_each([&](int i, int, int64_t) {
        sums[i] = hn::Add(hn::Load(d, earlier + i * kLanes), sums[i]);
      });
    }
    if (shard + 1 == tile.shards) break;
    float* partial = partials[kept++];
    for_each([&](int i, int, int64_t) { hn::Store(sums[i], d, partial + i * kLanes); });
  }
  // Any NaN reaches the probe, at a quarter of the cost of replacing each.
  auto probe = hn::Set(d, 1);
  for_each([&](int i, int row, int64_t lane) {
    hn::StoreU(sums[i], d, tile.c + row * tile.c_row + lane);
    if (i % 2 == 0) probe = hn::MulAdd(sums[i], sums[std::min(i + 1, Rows * Vectors - 1)], probe);
  });
  if (!hn::AllTrue(d, hn::Eq(probe, probe))) replace_nans(given, Rows, Vectors * kLanes);
}

#else

inline constexpr int64_t kLanes = 4;
inline constexpr int kTileVectors = 4;

using Floats [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = float;

// fma for four lanes, which the C library is slow at where the processor has no such instruction. A
// product of floats is exact in a double. Rounding its sum twice is right unless the first rounding
// leaves a tie, or the result is subnormal.
HWY_INLINE Floats fused(float a, Floats b, Floats c) {
#ifdef __SSE2__
  // NOLINTBEGIN(portability-simd-intrinsics): Highway 1.0 has no target for SSE2.
  using Words [[gnu::vector_size(16)]] = std::int32_t;
  const __m128d factor = _mm_set1_pd(a);
  const __m128d low = factor * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
  const __m128d high =
      factor * _mm_cvtps_pd(_mm_movehl_ps(b, b)) + _mm_cvtps_pd(_mm_movehl_ps(c, c));
  const Words dropped =
      std::bit_cast<Words>(_mm_shuffle_ps(_mm_castpd_ps(low), _mm_castpd_ps(high), 0x88)) &
      0x1FFFFFFF;
  const Words magnitude =
      std::bit_cast<Words>(_mm_shuffle_ps(_mm_castpd_ps(low), _mm_castpd_ps(high), 0xDD)) &
      0x7FFFFFFF;
  const Words doubts = (dropped == 0x10000000) | ((magnitude > 0) & (magnitude < 0x38100000));
  if (HWY_LIKELY(_mm_movemask_ps(std::bit_cast<__m128>(doubts)) == 0))
    return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
  // NOLINTEND(portability-simd-intrinsics)
#endif
  return Floats{std::fma(a, b[0], c[0]), std::fma(a, b[1], c[1]), std::fma(a, b[2], c[2]),
                std::fma(a, b[3], c[3])};
}

template <int Vectors>
HWY_NOINLINE void multiply_row(Floats* c, const float* a, const Tile& tile) {
  Floats partials[kMostPartials][Vectors];
  int kept = 0;
  const float* b = tile.b;
  for (int64_t shard = 0; shard < tile.shards; ++shard, ++kept) {
    Floats sums[Vectors];
    for (int i = 0; i < Vectors; ++i) sums[i] = tile.goes_on ? c[i] : Floats{};
    for (int64_t p = 0; p < tile.depth; ++p, a += tile.a_depth, b += tile.b_depth) {
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i)
        sums[i] = fused(*a, reinterpret_cast<const Floats*>(b)[i], sums[i]);
    }
    for (int carries = carries_of(shard, tile.shards); carries > 0; --carries, --kept) {
      for (int i = 0; i < Vectors; ++i) sums[i] += partials[kept - 1][i];
    }
    for (int i = 0; i < Vectors; ++i) partials[kept][i] = c[i] = sums[i];
  }
}

template <int Rows, int Vectors>
void multiply_tile(const Tile& tile) {
  for (int row = 0; row < Rows; ++row)
    multiply_row<Vectors>(reinterpret_cast<Floats*>(tile.c + row * tile.c_row),
                          tile.a + row * tile.a_row, tile);
  replace_nans(tile, Rows, Vectors * kLanes);
}

#endif
// NOLINTEND(*-avoid-c-arrays)

inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

template <int... Index>
constexpr auto tile_kernels(std::integer_sequence<int, Index...> /*all*/) {
  return std::array{&multiply_tile<Index / kTileVectors + 1, Index % kTileVectors + 1>...};
}

// For any size up to a whole tile's.
HWY_INLINE void multiply(const Tile& tile, int64_t rows, int64_t vectors) {
  static constexpr auto kKernels =
      tile_kernels(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  kKernels[(rows - 1) * kTileVectors + vectors - 1](tile);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
