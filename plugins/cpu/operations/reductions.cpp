// Sum, max and argmax over the middle axis of x[outer][length][inner].
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/reductions.cpp"
#include <hwy/foreach_target.h>

#include "operations/tree_sum-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// A tile is up to kWidth neighbouring columns of a band of rows. Tiles are the pieces of parallel
// work, and a band is a subtree of the sum, so the threads never affect the bits.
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
  const auto height = static_cast<int64_t>(std::bit_floor<std::uint64_t>(rows_per_piece(width)));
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
  for (int64_t apart = 1; apart < bands; apart *= 2) {
    for (int64_t band = 0; band + apart < bands; band += 2 * apart) {
      for (int64_t i = band * outputs; i < (band + 1) * outputs; ++i)
        partials[i] = Reducer::merge(partials[i], partials[i + apart * outputs]);
    }
  }
  std::transform(partials.data(), partials.data() + outputs, y, Reducer::result);
}

template <class T>
struct Sum {
  using Partial = T;

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
  static void add_rows(const T* x, int64_t rows, int64_t stride, int64_t columns, T* sums) {
    if (rows == 1) {
      std::copy_n(x, columns, sums);
    } else if (rows == 8) {
      for_lanes<T>(0, columns, [=](auto d, int64_t i) {
        const auto two = [=](int64_t row) {
          return hn::Add(hn::LoadU(d, x + row * stride + i),
                         hn::LoadU(d, x + (row + 1) * stride + i));
        };
        hn::StoreU(hn::Add(hn::Add(two(0), two(2)), hn::Add(two(4), two(6))), d, sums + i);
      });
    } else {
      const int64_t split = plugin::split_of({0, rows});
      std::array<T, kWidth> later;
      add_rows(x, split, stride, columns, sums);
      add_rows(x + split * stride, rows - split, stride, columns, later.data());
      for (int64_t i = 0; i < columns; ++i) sums[i] += later[i];
    }
  }

  static void tile(const T* x, int64_t /*first*/, int64_t rows, int64_t stride, int64_t columns,
                   T* sums) {
    if (rows == 0) {
      std::fill_n(sums, columns, T{0});
    } else if (stride > 1) {
      add_rows(x, rows, stride, columns, sums);
    } else {
      *sums = sum_in_runs({0, rows},
                          [x](plugin::Range run) { return sum_of_run(x + run.begin, run.size()); });
    }
  }

  static T merge(T earlier, T later) { return earlier + later; }
  static T result(T sum) { return plugin::canonical(sum); }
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
  static T result(Greatest<T>::Partial best) { return plugin::canonical(best.value); }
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

OperationList reduction_operations(Isa isa) { return LOCKSTEP_CPU_VERSION(list, isa)(); }

}  // namespace lockstep::cpu
#endif
