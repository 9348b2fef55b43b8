// Operations on elements of any type: fill, cast and gather.
#include "kernels/launch.cuh"

namespace lockstep::gpu {
namespace {

struct alignas(16) Quad {
  std::uint64_t low;
  std::uint64_t high;
};

template <class Word>
__global__ void fill_kernel(Word* y, int64_t count, Word bits) {
  for_each_index(count, [&](int64_t i) { y[i] = bits; });
}

template <class To, class From>
__global__ void cast_kernel(To* y, const From* x, int64_t count) {
  for_each_index(count, [&](int64_t i) { y[i] = canonical(plugin::convert<To>(x[i])); });
}

template <class Word>
__global__ void gather_kernel(Word* y, const Word* table, const int64_t* indices, int64_t count,
                              int64_t rows, int64_t words, OutOfRange* record) {
  for_each_index(count * words, [&](int64_t i) {
    const int64_t place = i / words;
    const int64_t word = i - place * words;
    if (is_in_range(indices, place, rows, word == 0, record))
      y[i] = table[indices[place] * words + word];
  });
}

void cast(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t count, int64_t from) {
  plugin::visit_type(type, [&]<class To>(To) {
    plugin::visit_type(static_cast<lks_type>(from), [&]<class From>(From) {
      launch<cast_kernel<To, From>>(stream, count, y, x, count);
    });
  });
}

void gather_rows(Stream& stream, lks_type type, Pointer y, Pointer table, Pointer indices,
                 int64_t count, int64_t rows, int64_t columns) {
  const std::size_t bytes = columns * plugin::type_size(type);
  OutOfRange* record = stream.check_range(RangeCheck::Subject::index, rows);
  const auto in_words_of = [&]<class Word>(Word) {
    const auto words = static_cast<int64_t>(bytes / sizeof(Word));
    launch<gather_kernel<Word>>(stream, count * words, y, table, indices, count, rows, words,
                                record);
  };
  // The widest words on which every row starts.
  const std::size_t starts = bytes | reinterpret_cast<std::uintptr_t>(y.as()) |
                             reinterpret_cast<std::uintptr_t>(table.as());
  if (starts % sizeof(Quad) == 0) return in_words_of(Quad{});
  if (starts % sizeof(std::uint32_t) == 0) return in_words_of(std::uint32_t{});
  in_words_of(std::uint8_t{});
}

}  // namespace

void fill(Stream& stream, lks_type type, Pointer y, int64_t count, int64_t bits) {
  const auto with = [&]<class Word>(Word word) {
    launch<fill_kernel<Word>>(stream, count, y, count, word);
  };
  switch (plugin::type_size(type)) {
    case 1: return with(static_cast<std::uint8_t>(bits));
    case 2: return with(static_cast<std::uint16_t>(bits));
    case 4: return with(static_cast<std::uint32_t>(bits));
    default: return with(bits);
  }
}

OperationList movement_operations() {
  static constexpr std::array kList{
      operation<fill>(LKS_OP_FILL, plugin::kAllTypes),
      operation<cast>(LKS_OP_CAST, plugin::kAllTypes),
      operation<gather_rows>(LKS_OP_GATHER_ROWS, plugin::kAllTypes),
  };
  return kList;
}

}  // namespace lockstep::gpu
