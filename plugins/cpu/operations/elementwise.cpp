// Arithmetic on single elements.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// y = function(d, inputs...), vector by vector.
template <class Function, class... Inputs>
void map(const Stream& stream, lks_type type, int64_t count, Function function, Pointer y,
         Inputs... inputs) {
  visit_float(type, [&]<class T>(T) {
    spread_lanes<T>(stream, count, [=](auto d, int64_t i) {
      store_result(function(d, hn::LoadU(d, inputs.template as<T>() + i)...), d, y.as<T>() + i);
    });
  });
}

void add(Stream& stream, lks_type type, Pointer y, Pointer a, Pointer b, int64_t count) {
  map(stream, type, count, [](auto, auto u, auto v) { return hn::Add(u, v); }, y, a, b);
}

void subtract(Stream& stream, lks_type type, Pointer y, Pointer a, Pointer b, int64_t count) {
  map(stream, type, count, [](auto, auto u, auto v) { return hn::Sub(u, v); }, y, a, b);
}

void multiply(Stream& stream, lks_type type, Pointer y, Pointer a, Pointer b, int64_t count) {
  map(stream, type, count, [](auto, auto u, auto v) { return hn::Mul(u, v); }, y, a, b);
}

void divide(Stream& stream, lks_type type, Pointer y, Pointer a, Pointer b, int64_t count) {
  map(stream, type, count, [](auto, auto u, auto v) { return hn::Div(u, v); }, y, a, b);
}

void scale(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t count, double factor) {
  const auto times = [factor]<class D>(D d, auto v) {
    return hn::Mul(v, hn::Set(d, static_cast<hn::TFromD<D>>(factor)));
  };
  map(stream, type, count, times, y, x);
}

void clamp(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t count, double low,
           double high) {
  const auto limit = [low, high]<class D>(D d, auto v) {
    const auto lowest = hn::Set(d, static_cast<hn::TFromD<D>>(low));
    const auto highest = hn::Set(d, static_cast<hn::TFromD<D>>(high));
    return hn::IfThenElse(hn::Lt(v, lowest), lowest,
                          hn::IfThenElse(hn::Gt(v, highest), highest, v));
  };
  map(stream, type, count, limit, y, x);
}

void relu(Stream& stream, lks_type type, Pointer y, Pointer x, int64_t count) {
  const auto cut = [](auto d, auto v) { return hn::IfThenZeroElse(hn::Lt(v, hn::Zero(d)), v); };
  map(stream, type, count, cut, y, x);
}

void relu_backward(Stream& stream, lks_type type, Pointer dx, Pointer dy, Pointer y,
                   int64_t count) {
  const auto pass = [](auto d, auto gradient, auto v) {
    return hn::IfThenElseZero(hn::Gt(v, hn::Zero(d)), gradient);
  };
  map(stream, type, count, pass, dx, dy, y);
}

void add_bias(Stream& stream, lks_type type, Pointer y, Pointer x, Pointer bias, int64_t rows,
              int64_t columns) {
  if (columns == 0) return;
  visit_float(type, [&]<class T>(T) {
    spread(stream.host(), rows, rows_per_piece(columns), [&](int64_t begin, int64_t end) {
      for (int64_t start = begin * columns; start < end * columns; start += columns) {
        for_lanes<T>(0, columns, [=](auto d, int64_t i) {
          const auto sum =
              hn::Add(hn::LoadU(d, x.as<T>() + start + i), hn::LoadU(d, bias.as<T>() + i));
          store_result(sum, d, y.as<T>() + start + i);
        });
      }
    });
  });
}

OperationList list() {
  static constexpr std::array kList{
      operation<add>(LKS_OP_ADD, kFloats),
      operation<subtract>(LKS_OP_SUBTRACT, kFloats),
      operation<multiply>(LKS_OP_MULTIPLY, kFloats),
      operation<divide>(LKS_OP_DIVIDE, kFloats),
      operation<scale>(LKS_OP_SCALE, kFloats),
      operation<clamp>(LKS_OP_CLAMP, kFloats),
      operation<relu>(LKS_OP_RELU, kFloats),
      operation<relu_backward>(LKS_OP_RELU_BACKWARD, kFloats),
      operation<add_bias>(LKS_OP_ADD_BIAS, kFloats),
  };
  return kList;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

OperationList elementwise_operations(Isa isa) { return LOCKSTEP_CPU_VERSION(list, isa)(); }

}  // namespace lockstep::cpu
#endif
