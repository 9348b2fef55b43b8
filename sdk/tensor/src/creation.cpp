#include <bit>
#include <cstring>

#include <lockstep/creation.hpp>
#include <lockstep/detail/recorder.hpp>

#include "checks.hpp"
#include "standard.hpp"

namespace lockstep {

using detail::Definition;
using detail::refuse;
using detail::standard;

namespace {

constexpr Definition kFill{LKS_OP_FILL};
constexpr Definition kCast{LKS_OP_CAST};
constexpr Definition kGatherRows{LKS_OP_GATHER_ROWS};
constexpr Definition kUniform{LKS_OP_UNIFORM};
constexpr Definition kNormal{LKS_OP_NORMAL};

template <class Number>
void fill_with(const Tensor& y, Number value) {
  static_assert(std::endian::native == std::endian::little);
  std::int64_t bits = 0;
  plugin::visit_type(static_cast<lks_type>(y.type()), [&]<class T>(T) {
    const T element = convert<T>(value);
    std::memcpy(&bits, &element, sizeof(T));
  });
  standard<kFill>(y)(y.type(), {y, y.elements(), bits});
}

// The stream moves on only if the call is accepted.
void draw(const Operation& operation, const Tensor& y, RandomStream& random, double first,
          double second) {
  const auto [key, stream, counter] = random.position();
  operation(y.type(), {y, y.elements(), first, second, key, stream, counter});
  static_cast<void>(random.take(y.elements()));
}

}  // namespace

Tensor empty(const Runtime& runtime, const Shape& shape, Type type) {
  const std::size_t bytes = detail::bytes_of(shape, type);
  detail::Recorder* recorder = detail::Recorder::current(runtime);
  return {recorder != nullptr ? recorder->allocate(bytes) : runtime.allocate(bytes), shape, type};
}

Tensor zeros(const Runtime& runtime, const Shape& shape, Type type) {
  Tensor y = empty(runtime, shape, type);
  fill(y, 0);
  return y;
}

Tensor ones(const Runtime& runtime, const Shape& shape, Type type) {
  Tensor y = empty(runtime, shape, type);
  fill(y, 1);
  return y;
}

Tensor detail::upload(const Runtime& runtime, std::span<const std::byte> bytes, const Shape& shape,
                      Type type) {
  if (bytes.size() != bytes_of(shape, type)) {
    refuse("tensor", "{} values do not fill the shape {}", bytes.size() / size_of(type),
           to_string(shape));
  }
  Tensor y = empty(runtime, shape, type);
  runtime.write(y.buffer(), bytes);
  return y;
}

void fill(const Tensor& y, double value) { fill_with(y, value); }
void fill(const Tensor& y, std::int64_t value) { fill_with(y, value); }

Tensor copy(const Tensor& x, Into y) {
  Tensor out = detail::result_like("copy", y, x);
  if (out.buffer() != x.buffer()) x.runtime().copy(out.buffer(), x.buffer());
  return out;
}

Tensor cast(const Tensor& x, Type type, Into y) {
  Tensor out = detail::result("cast", y, x, x.shape(), type);
  standard<kCast>(x)(type, {out, x, x.elements(), static_cast<lks_type>(x.type())});
  return out;
}

Tensor gather_rows(const Tensor& table, const Tensor& indices, Into y) {
  if (table.shape().axes() == 0 || indices.shape().axes() != 1 || indices.type() != Type::i64) {
    refuse("gather_rows", "it needs a table with rows and a list of i64 indices, not {} and {}",
           describe(table), describe(indices));
  }
  const Shape row = table.shape().without(0);
  Tensor out =
      detail::result("gather_rows", y, table, row.prepend(indices.elements()), table.type());
  standard<kGatherRows>(table)(
      table.type(), {out, table, indices, indices.elements(), table.shape()[0], row.elements()});
  return out;
}

void fill_uniform(const Tensor& y, RandomStream& random, double low, double high) {
  detail::check_range("uniform", "low", low, -detail::kLargestFloat / 2, detail::kLargestFloat / 2);
  detail::check_range("uniform", "high", high, low, detail::kLargestFloat / 2);
  draw(standard<kUniform>(y), y, random, low, high);
}

void fill_normal(const Tensor& y, RandomStream& random, double mean, double deviation) {
  detail::check_range("normal", "mean", mean, -detail::kLargestFloat, detail::kLargestFloat);
  detail::check_range("normal", "deviation", deviation, 0, detail::kLargestFloat);
  draw(standard<kNormal>(y), y, random, mean, deviation);
}

Tensor uniform(const Runtime& runtime, const Shape& shape, double low, double high) {
  Tensor y = empty(runtime, shape);
  fill_uniform(y, runtime.random(), low, high);
  return y;
}

Tensor normal(const Runtime& runtime, const Shape& shape, double mean, double deviation) {
  Tensor y = empty(runtime, shape);
  fill_normal(y, runtime.random(), mean, deviation);
  return y;
}

}  // namespace lockstep
