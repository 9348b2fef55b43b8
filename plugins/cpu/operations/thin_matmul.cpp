#include "operations/thin_matmul.hpp"

#include <algorithm>
#include <array>
#include <memory>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/thin_matmul.cpp"
#include <hwy/foreach_target.h>
// Highway wants foreach_target.h first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

#if HWY_NATIVE_FMA && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128 && !HWY_HAVE_SCALABLE

namespace hn = hwy::HWY_NAMESPACE;

// A block of the result is two vectors of rows by six columns, which fills AVX2's registers.
constexpr hn::ScalableTag<float> kVector;
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kVector));
constexpr int64_t kRows = 2 * kLanes;
constexpr int64_t kColumns = 6;

// Makes panel[k][kRows] of `rows` rows. The last one stands in for those that are missing.
void transpose(float* panel, const float* a, int64_t rows, int64_t k) {
  const hn::Full128<float> four;
  for (int64_t row = 0; row < kRows; row += 4) {
    std::array<const float*, 4> from{};
    for (int64_t i = 0; i < 4; ++i) from[i] = a + std::min(row + i, rows - 1) * k;
    int64_t at = 0;
    for (; at + 4 <= k; at += 4) {
      const auto low02 =
          hn::InterleaveLower(four, hn::LoadU(four, from[0] + at), hn::LoadU(four, from[2] + at));
      const auto low13 =
          hn::InterleaveLower(four, hn::LoadU(four, from[1] + at), hn::LoadU(four, from[3] + at));
      const auto high02 =
          hn::InterleaveUpper(four, hn::LoadU(four, from[0] + at), hn::LoadU(four, from[2] + at));
      const auto high13 =
          hn::InterleaveUpper(four, hn::LoadU(four, from[1] + at), hn::LoadU(four, from[3] + at));
      float* to = panel + at * kRows + row;
      hn::Store(hn::InterleaveLower(four, low02, low13), four, to);
      hn::Store(hn::InterleaveUpper(four, low02, low13), four, to + kRows);
      hn::Store(hn::InterleaveLower(four, high02, high13), four, to + 2 * kRows);
      hn::Store(hn::InterleaveUpper(four, high02, high13), four, to + 3 * kRows);
    }
    for (; at < k; ++at) {
      for (int64_t i = 0; i < 4; ++i) panel[at * kRows + row + i] = from[i][at];
    }
  }
}

// Fills block[kColumns][kRows]. Likewise, the last of the `columns` stands in.
HWY_NOINLINE void multiply_block(float* block, const float* panel, const float* b, int64_t columns,
                                 int64_t k) {
  std::array<const float*, kColumns> from{};
  std::array<std::array<hn::Vec<decltype(kVector)>, 2>, kColumns> sums;
#pragma GCC unroll 6
  for (int64_t i = 0; i < kColumns; ++i) {
    from[i] = b + std::min(i, columns - 1) * k;
    sums[i] = {hn::Zero(kVector), hn::Zero(kVector)};
  }
#pragma GCC unroll 4
  for (int64_t at = 0; at < k; ++at, panel += kRows) {
    const auto first = hn::Load(kVector, panel);
    const auto second = hn::Load(kVector, panel + kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kColumns; ++i) {
      const auto factor = hn::Set(kVector, from[i][at]);
      sums[i][0] = hn::MulAdd(factor, first, sums[i][0]);
      sums[i][1] = hn::MulAdd(factor, second, sums[i][1]);
    }
  }
#pragma GCC unroll 6
  for (int64_t i = 0; i < kColumns; ++i) {
    hn::Store(sums[i][0], kVector, block + i * kRows);
    hn::Store(sums[i][1], kVector, block + i * kRows + kLanes);
  }
}

bool thin_product(float* c, int64_t stride, const float* a, const float* b, int64_t m, int64_t n,
                  int64_t k) {
  // Measured on AVX2, sgemm is as fast for more rows, for panels that are not nearly full or that
  // outgrow the second-level cache, and for too small a matrix.
  const int64_t padded = (m + kRows - 1) / kRows * kRows;
  if (m > 64 || m * 8 < padded * 7 || k > (128 << 10) / padded || k < 256 || n < 128) return false;

  const auto room = std::make_unique_for_overwrite<float[]>(
      padded * k + kLanes);  // NOLINT(modernize-avoid-c-arrays)
  float* panels =
      room.get() + (-reinterpret_cast<std::uintptr_t>(room.get()) / sizeof(float)) % kLanes;
  for (int64_t row = 0; row < m; row += kRows) transpose(panels + row * k, a + row * k, m - row, k);
  HWY_ALIGN std::array<float, kColumns * kRows> block;
  for (int64_t column = 0; column < n; column += kColumns) {
    const int64_t columns = std::min(kColumns, n - column);
    for (int64_t row = 0; row < m; row += kRows) {
      multiply_block(block.data(), panels + row * k, b + column * k, columns, k);
      for (int64_t i = 0; i < std::min(kRows, m - row); ++i) {
        for (int64_t j = 0; j < columns; ++j)
          c[(row + i) * stride + column + j] = block[j * kRows + i];
      }
    }
  }
  return true;
}

#else

bool thin_product(float*, int64_t, const float*, const float*, int64_t, int64_t, int64_t) {
  return false;
}

#endif

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(thin_product);

bool multiply_thin(float* c, std::int64_t stride, const float* a, const float* b, std::int64_t m,
                   std::int64_t n, std::int64_t k) {
  return HWY_DYNAMIC_DISPATCH(thin_product)(c, stride, a, b, m, n, k);
}

}  // namespace lockstep::cpu
#endif
