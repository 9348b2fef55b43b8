// Operations on elements of any type: fill, cast and gather.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/movement.cpp"
#include <hwy/foreach_target.h>

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

void fill(Stream& stream, lks_type type, Pointer y, int64_t count, int64_t bits) {
  plugin::visit_type(type, [&]<class T>(T) {
    using Bits = hwy::UnsignedFromSize<sizeof(T)>;
    spread(stream.host(), count, 4 * kGrain, [&](int64_t begin, int64_t end) {
      std::fill(y.as<Bits>() + begin, y.as<Bits>() + end, static_cast<Bits>(bits));
    });
  });
}

template <class To, class From>
void convert_run(To* HWY_RESTRICT to, const From* HWY_RESTRICT from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = plugin::canonical(plugin::convert<To>(from[i]));
}

void cast(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t count, int64_t from) {
  spread(stream.host(), count, kGrain, [&](int64_t begin, int64_t end) {
    plugin::visit_type(type, [&]<class To>(To) {
      plugin::visit_type(static_cast<lks_type>(from), [&]<class From>(From) {
        convert_run(y.as<To>() + begin, x.as<From>() + begin, end - begin);
      });
    });
  });
}

void gather_rows(Stream& stream, lks_type type, Pointer y, Pointer table, Pointer indices,
                 int64_t count, int64_t rows, int64_t columns) {
  if (columns == 0) return;
  const int64_t bytes = columns * static_cast<int64_t>(plugin::type_size(type));
  spread(stream.host(), count, rows_per_piece(columns), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = indices.as<int64_t>()[i];
      if (row < 0 || row >= rows) {
        throw plugin::Error(
            LKS_INVALID_ARGUMENT,
            fmt::format("index {} at place {} is out of range: there are {} rows", row, i, rows));
      }
      std::copy_n(table.as() + row * bytes, bytes, y.as() + i * bytes);
    }
  });
}

OperationList list() {
  static constexpr std::array kList{
      operation<fill>(LKS_OP_FILL, plugin::kAllTypes),
      operation<cast>(LKS_OP_CAST, plugin::kAllTypes),
      operation<gather_rows>(LKS_OP_GATHER_ROWS, plugin::kAllTypes),
  };
  return kList;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

OperationList movement_operations(Isa isa) { return LOCKSTEP_CPU_VERSION(list, isa)(); }

}  // namespace lockstep::cpu
#endif
