// Transposes a block of a matrix.
#if defined(LOCKSTEP_CPU_TRANSPOSE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_TRANSPOSE_INL
#undef LOCKSTEP_CPU_TRANSPOSE_INL
#else
#define LOCKSTEP_CPU_TRANSPOSE_INL
#endif

#include <bit>

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

inline constexpr auto kSquare = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<float>()));

// Of as many columns as a vector has lanes. The last of the `rows` stands in for those that are
// missing.
HWY_INLINE void transpose_square(float* to, int64_t to_stride, const float* from, int64_t stride,
                                 int64_t rows) {
  const hn::ScalableTag<float> d;
  // A std::array's constructor would be compiled for another target than these vectors.
  hn::Vec<decltype(d)> lines[2][kSquare];  // NOLINT(*-avoid-c-arrays)
  constexpr int kRounds = std::countr_zero<std::uint64_t>(kSquare);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSquare; ++i)
    lines[0][i] = hn::LoadU(d, from + std::min(i, rows - 1) * stride);
#if HWY_TARGET != HWY_SCALAR
  // Each round turns the bits of an element's number round by one.
#pragma GCC unroll 4
  for (int round = 0; round < kRounds; ++round) {
    const auto& before = lines[round % 2];
    auto& after = lines[1 - round % 2];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kSquare / 2; ++i) {
      after[i] = hn::ConcatEven(d, before[2 * i + 1], before[2 * i]);
      after[i + kSquare / 2] = hn::ConcatOdd(d, before[2 * i + 1], before[2 * i]);
    }
  }
#endif
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSquare; ++i) hn::StoreU(lines[kRounds % 2][i], d, to + i * to_stride);
}

// Sets to[column][row] to from[row][column]. If `may_pad`, it may write on to a whole vector.
inline void transpose(float* to, int64_t to_stride, const float* from, int64_t stride, int64_t rows,
                      int64_t columns, bool may_pad) {
  if (columns < kSquare || (rows < kSquare && !may_pad)) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row)
        to[column * to_stride + row] = from[row * stride + column];
    }
    return;
  }
  // The last square of each way overlaps the one before it.
  for (int64_t next_row = 0; next_row < rows; next_row += kSquare) {
    const int64_t row = may_pad ? next_row : std::min(next_row, rows - kSquare);
    for (int64_t next = 0; next < columns; next += kSquare) {
      const int64_t column = std::min(next, columns - kSquare);
      float* target = to + column * to_stride + row;
      const float* source = from + row * stride + column;
      rows - row >= kSquare ? transpose_square(target, to_stride, source, stride, kSquare)
                            : transpose_square(target, to_stride, source, stride, rows - row);
    }
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
