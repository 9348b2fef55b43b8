// Sum, max and argmax over the middle axis of x[outer][length][inner].
//
// A team of threads shares each output. Where that would leave the device idle, the axis is cut
// into bands, and a second launch merges their partial results. A band is a subtree of the sum.
#include <limits>

#include "kernels/teams.cuh"

namespace lockstep::gpu {
namespace {

constexpr int64_t kEnoughTiles = 1024;

// A block covers `width` neighbouring columns of `slabs` values of the outer axis.
struct Layout {
  int64_t outer;
  int64_t length;
  int64_t inner;
  int width = power_of_two_for(inner, 32);
  int members = power_of_two_for(divide_up(length, kRun), kThreads / width);
  int64_t slabs = kThreads / width / members;
  int64_t strips = divide_up(inner, width);
  int64_t height = length;  // Of a band.
  int64_t bands = 1;

  [[nodiscard]] constexpr int64_t tiles() const { return divide_up(outer, slabs) * strips * bands; }
};

template <class T>
struct Sum {
  using Partial = T;

  static __device__ T nothing() { return -T{0}; }
  static __device__ T of(T value, int64_t /*place*/) { return value; }
  static __device__ T merge(T a, T b) { return a + b; }
};

template <class T>
struct Greatest {
  struct Partial {
    T value;
    int64_t place;
  };

  static __device__ Partial nothing() {
    return {-std::numeric_limits<T>::infinity(), std::numeric_limits<int64_t>::max()};
  }
  static __device__ Partial of(T value, int64_t place) { return {value, place}; }
  static __device__ Partial of(Partial partial, int64_t /*band*/) { return partial; }

  static __device__ Partial merge(Partial a, Partial b) {
    const bool a_is_nan = a.value != a.value;  // NOLINT(misc-redundant-expression)
    const bool b_is_nan = b.value != b.value;  // NOLINT(misc-redundant-expression)
    if (a.value == b.value || (a_is_nan && b_is_nan)) return a.place < b.place ? a : b;
    return a_is_nan || a.value > b.value ? a : b;
  }
};

// What is kept of a partial result: all of it, its value, or its place.
template <class Out, class Partial>
__device__ Out result_of(Partial partial) {
  if constexpr (std::is_same_v<Out, Partial>) {
    return canonical(partial);
  } else if constexpr (std::is_same_v<Out, int64_t>) {
    return partial.place;
  } else {
    return canonical(partial.value);
  }
}

template <class T>
struct alignas(16) Run {
  T values[kRun];  // NOLINT(*-avoid-c-arrays): registers.
};

// Writes y[outer][bands][inner].
template <class Reducer, class Out, class In>
__global__ void reduce_kernel(Out* y, const In* x, Layout layout) {
  const auto merge = [](auto a, auto b) { return Reducer::merge(a, b); };
  for_each_tile(layout.tiles(), [&](int64_t tile) {
    const int64_t column = tile % layout.strips * layout.width + thread_in_block() % layout.width;
    const int64_t band = tile / layout.strips % layout.bands;
    const int64_t slab = tile / layout.strips / layout.bands * layout.slabs +
                         thread_in_block() / (layout.width * layout.members);
    const bool exists = column < layout.inner && slab < layout.outer;
    const int64_t begin = band * layout.height;
    const int64_t end = band + 1 < layout.bands ? begin + layout.height : layout.length;

    const auto run = [&](int64_t first) {
      if (!exists || first >= end) return Reducer::nothing();
      const In* from = x + (slab * layout.length + first) * layout.inner + column;
      if (layout.inner == 1 && first + kRun <= end &&
          reinterpret_cast<std::uintptr_t>(from) % alignof(Run<In>) == 0) {
        const Run<In> whole = *reinterpret_cast<const Run<In>*>(from);
        return merge_run([&](int i) { return Reducer::of(whole.values[i], first + i); }, merge);
      }
      return merge_run(
          [&](int i) {
            return first + i < end ? Reducer::of(from[i * layout.inner], first + i)
                                   : Reducer::nothing();
          },
          merge);
    };
    const auto partial = merge_terms(begin, end, layout.members, layout.width, run, merge);
    if (exists && thread_in_block() / layout.width % layout.members == 0)
      y[(slab * layout.bands + band) * layout.inner + column] = result_of<Out>(partial);
  });
}

template <class Reducer, class Out, class T>
void reduce(Stream& stream, Out* y, const T* x, Layout layout) {
  using Partial = typename Reducer::Partial;  // NOLINT(readability-redundant-typename): for hipcc.
  static_assert(kEnoughTiles * kThreads * sizeof(Partial) <= Stream::kScratchBytes);
  if (layout.tiles() == 0) return;
  const int64_t most_bands = std::max<int64_t>(1, kEnoughTiles / layout.tiles());
  for (layout.height = int64_t{2} * layout.members * kRun;
       layout.height * most_bands < layout.length;)
    layout.height *= 2;
  layout.bands = divide_up(layout.length, layout.height);
  if (layout.bands == 1)
    return launch_tiles<reduce_kernel<Reducer, Out, T>>(stream, layout.tiles(), y, x, layout);

  auto* partials = reinterpret_cast<Partial*>(stream.scratch());
  const Layout rest{layout.outer, layout.bands, layout.inner};
  launch_tiles<reduce_kernel<Reducer, Partial, T>>(stream, layout.tiles(), partials, x, layout);
  launch_tiles<reduce_kernel<Reducer, Out, Partial>>(stream, rest.tiles(), y, partials, rest);
}

template <template <class> class Reducer, bool GivesPlace>
void reduction(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t outer, int64_t length,
               int64_t inner) {
  if (length == 0) return fill(stream, type, y, outer * inner, 0);
  visit_float(type, [&]<class T>(T) {
    using Out = std::conditional_t<GivesPlace, int64_t, T>;
    reduce<Reducer<T>>(stream, y.as<Out>(), x.as<const T>(), Layout{outer, length, inner});
  });
}

}  // namespace

OperationList reduction_operations() {
  static constexpr std::array kList{
      operation<reduction<Sum, false>>(LKS_OP_SUM, kFloats),
      operation<reduction<Greatest, false>>(LKS_OP_MAX, kFloats),
      operation<reduction<Greatest, true>>(LKS_OP_ARGMAX, kFloats),
  };
  return kList;
}

}  // namespace lockstep::gpu
