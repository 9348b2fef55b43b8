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

// A block of the result is two vectors of rows by some columns. Six fill AVX2's registers.
constexpr hn::ScalableTag<float> kVector;
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kVector));
constexpr int64_t kRows = 2 * kLanes;
constexpr int64_t kColumns = kLanes >= 16 ? 8 : 6;

HWY_INLINE void transpose_four(float* to, int64_t to_stride, const float* from, int64_t stride) {
  const hn::Full128<float> four;
  const auto row = [&](int64_t i) { return hn::LoadU(four, from + i * stride); };
  const auto low02 = hn::InterleaveLower(four, row(0), row(2));
  const auto low13 = hn::InterleaveLower(four, row(1), row(3));
  const auto high02 = hn::InterleaveUpper(four, row(0), row(2));
  const auto high13 = hn::InterleaveUpper(four, row(1), row(3));
  hn::StoreU(hn::InterleaveLower(four, low02, low13), four, to);
  hn::StoreU(hn::InterleaveUpper(four, low02, low13), four, to + to_stride);
  hn::StoreU(hn::InterleaveLower(four, high02, high13), four, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(four, high02, high13), four, to + 3 * to_stride);
}

// Sets to[column][row] to from[row][column].
void transpose(float* to, int64_t to_stride, const float* from, int64_t stride, int64_t rows,
               int64_t columns) {
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_columns = columns / 4 * 4;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t column = 0; column < whole_columns; column += 4)
      transpose_four(to + column * to_stride + row, to_stride, from + row * stride + column,
                     stride);
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      to[column * to_stride + row] = from[row * stride + column];
  }
}

// Fills block[kColumns][kRows]. The last of the `columns` stands in for those that are missing.
HWY_NOINLINE void multiply_block(float* block, const float* panel, const float* b, int64_t columns,
                                 int64_t k) {
  std::array<const float*, kColumns> from{};
  std::array<std::array<hn::Vec<decltype(kVector)>, 2>, kColumns> sums;
#pragma GCC unroll 8
  for (int64_t i = 0; i < kColumns; ++i) {
    from[i] = b + std::min(i, columns - 1) * k;
    sums[i] = {hn::Zero(kVector), hn::Zero(kVector)};
  }
#pragma GCC unroll 4
  for (int64_t at = 0; at < k; ++at, panel += kRows) {
    const auto first = hn::Load(kVector, panel);
    const auto second = hn::Load(kVector, panel + kLanes);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kColumns; ++i) {
      const auto factor = hn::Set(kVector, from[i][at]);
      sums[i][0] = hn::MulAdd(factor, first, sums[i][0]);
      sums[i][1] = hn::MulAdd(factor, second, sums[i][1]);
    }
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < kColumns; ++i) {
    hn::Store(sums[i][0], kVector, block + i * kRows);
    hn::Store(sums[i][1], kVector, block + i * kRows + kLanes);
  }
}

bool thin_product(float* c, int64_t stride, const float* a, const float* b, int64_t m, int64_t n,
                  int64_t k) {
  // Measured on AVX2 and AVX-512, sgemm is as fast for more rows, for panels that are not nearly
  // full or that outgrow the second-level cache, and for too small a matrix.
  const bool is_small = kLanes >= 16 ? k < 64 : k < 256 || n < 128;
  const int64_t padded = (m + kRows - 1) / kRows * kRows;
  if (m > 64 || m * 8 < padded * 7 || k > (128 << 10) / padded || is_small) return false;

  const auto room = std::make_unique_for_overwrite<float[]>(
      padded * k + kLanes);  // NOLINT(modernize-avoid-c-arrays)
  float* panels =
      room.get() + (-reinterpret_cast<std::uintptr_t>(room.get()) / sizeof(float)) % kLanes;
  if (m < padded) std::fill_n(panels + (padded - kRows) * k, kRows * k, 0.0F);
  for (int64_t row = 0; row < m; row += kRows)
    transpose(panels + row * k, kRows, a + row * k, k, std::min(kRows, m - row), k);
  HWY_ALIGN std::array<float, kColumns * kRows> block;
  for (int64_t column = 0; column < n; column += kColumns) {
    const int64_t columns = std::min(kColumns, n - column);
    for (int64_t row = 0; row < m; row += kRows) {
      multiply_block(block.data(), panels + row * k, b + column * k, columns, k);
      transpose(c + row * stride + column, stride, block.data(), kRows, columns,
                std::min(kRows, m - row));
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
