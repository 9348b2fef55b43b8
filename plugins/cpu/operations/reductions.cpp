// Sum, max and argmax over the middle axis of x[outer][length][inner].
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/reductions.cpp"
#include <hwy/foreach_target.h>

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// A tile is up to kWidth neighbouring columns of a band of rows. Tiles are the pieces of parallel
// work, and their partial results are merged in order, so the threads never affect the bits.
constexpr int64_t kWidth = 256;

struct Sizes {
  int64_t outer;
  int64_t length;
  int64_t inner;
};

// `Reducer` has a Partial type and three functions: tile(x, first row, rows, stride, width,
// partials), merge(earlier, later) and result(partial).
template <class Reducer, class T, class Result>
void reduce(const Stream& stream, Result* y, const T* x, Sizes sizes) {
  using Partial = Reducer::Partial;
  const int64_t length = sizes.length;
  const int64_t inner = sizes.inner;
  const int64_t outputs = sizes.outer * inner;
  if (outputs == 0) return;
  const int64_t width = std::min(inner, kWidth);
  const int64_t strips = (inner + width - 1) / width;
  const int64_t height = rows_per_piece(width);
  const int64_t bands = std::max<int64_t>(1, (length + height - 1) / height);
  std::vector<Partial> partials(bands > 1 ? bands * outputs : 0);

  const auto run_tile = [&](int64_t tile) {
    const int64_t column = tile % strips * width;
    const int64_t band = tile / strips % bands;
    const int64_t slab = tile / strips / bands;
    const int64_t columns = std::min(width, inner - column);
    const int64_t row = band * height;
    const int64_t output = slab * inner + column;
    std::array<Partial, kWidth> own;
    Partial* into = bands > 1 ? &partials[band * outputs + output] : own.data();
    Reducer::tile(x + (slab * length + row) * inner + column, row, std::min(height, length - row),
                  inner, columns, into);
    if (bands == 1) std::transform(into, into + columns, y + output, Reducer::result);
  };
  spread(stream.host(), sizes.outer * bands * strips,
         rows_per_piece(std::min(height, length) * width), [&](int64_t begin, int64_t end) {
           for (int64_t tile = begin; tile < end; ++tile) run_tile(tile);
         });
  if (bands == 1) return;
  for (int64_t band = 1; band < bands; ++band) {
    for (int64_t i = 0; i < outputs; ++i)
      partials[i] = Reducer::merge(partials[i], partials[band * outputs + i]);
  }
  std::transform(partials.data(), partials.data() + outputs, y, Reducer::result);
}

template <class T>
struct Sum {
  using Partial = T;

  static void add_rows(const T* x, int64_t rows, int64_t stride, int64_t columns, T* sums) {
    std::fill_n(sums, columns, T{0});
    for (const T* row = x; rows-- > 0; row += stride) {
      for_lanes<T>(0, columns, [=](auto d, int64_t i) {
        hn::StoreU(hn::Add(hn::LoadU(d, sums + i), hn::LoadU(d, row + i)), d, sums + i);
      });
    }
  }

  static void tile(const T* x, int64_t /*first*/, int64_t rows, int64_t stride, int64_t columns,
                   T* sums) {
    // A contiguous run is folded to a fixed width first, whatever the width of the vectors.
    constexpr int64_t kFold = 64;
    if (stride > 1) return add_rows(x, rows, stride, columns, sums);
    T sum = 0;
    if (rows >= kFold) {
      std::array<T, kFold> folded;
      add_rows(x, rows / kFold, kFold, kFold, folded.data());
      for (const T part : folded) sum += part;
    }
    for (int64_t i = rows / kFold * kFold; i < rows; ++i) sum += x[i];
    *sums = sum;
  }

  static T merge(T earlier, T later) { return earlier + later; }
  static T result(T sum) { return sum; }
};

template <class T>
struct Greatest {
  struct Partial {
    T value;
    int64_t place;
  };

  static Partial merge(Partial earlier, Partial later) {
    return later.value <= earlier.value || std::isnan(earlier.value) ? earlier : later;
  }

  static void tile(const T* x, int64_t first, int64_t rows, int64_t stride, int64_t columns,
                   Partial* best) {
    for (int64_t i = 0; i < columns; ++i) best[i] = {x[i], first};
    for (int64_t row = 1; row < rows; ++row) {
      for (int64_t i = 0; i < columns; ++i)
        best[i] = merge(best[i], {x[row * stride + i], first + row});
    }
  }
};

template <class T>
struct Max : Greatest<T> {
  static T result(Greatest<T>::Partial best) { return best.value; }
};

template <class T>
struct Argmax : Greatest<T> {
  static int64_t result(Greatest<T>::Partial best) { return best.place; }
};

template <template <class> class Reducer>
void reduction(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t outer, int64_t length,
               int64_t inner) {
  visit_float(type, [&]<class T>(T) {
    using Result = decltype(Reducer<T>::result({}));
    reduce<Reducer<T>>(stream, y.as<Result>(), x.as<T>(), {outer, length, inner});
  });
}

OperationList list() {
  static constexpr std::array kList{
      operation<reduction<Sum>>(LKS_OP_SUM, kFloats),
      operation<reduction<Max>>(LKS_OP_MAX, kFloats),
      operation<reduction<Argmax>>(LKS_OP_ARGMAX, kFloats),
  };
  return kList;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(list);

OperationList reduction_operations() { return HWY_DYNAMIC_DISPATCH(list)(); }

}  // namespace lockstep::cpu
#endif
