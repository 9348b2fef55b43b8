// The definitions of arithmetic on elements, in double precision.
// One +, -, * or / of floats, done in double and then rounded, gives the float's own result.
#include <array>
#include <cmath>

#include <lockstep/plugin/operations.h>

#include "check/operation_test.hpp"

namespace lockstep::check {
namespace {

// Empty, around the widths of vectors, and more than one piece of parallel work.
constexpr std::array kCounts{0, 1, 17, 1000, 70'001, kLarge};

// Noise. If there is room, the two operands start with every pair of awkward values.
Doubles operand(lks_type type, int64_t count, int which) {
  const double least = type == LKS_F32 ? 0x1p-149 : 0x1p-1074;
  const std::array awkward{0.0, -0.0, 1.0, least, -1000 * least, kInfinity, -kInfinity, kOddNaN};
  Doubles values = noise(type, count, which);
  for (std::size_t i = 0; count >= 64 && i < 64; ++i)
    values[i] = awkward.at(which == 0 ? i / 8 : i % 8);
  return values;
}

template <auto Function>
void binary(const OperationTest& test) {
  for (const int count : kCounts) {
    const Doubles a = operand(test.type, count, 0);
    const Doubles b = operand(test.type, count, 1);
    const Doubles y = generate(count, [&](int64_t i) { return Function(a[i], b[i]); });
    test.expect(
        {exactly(Array::of(test.type, y)), Array::of(test.type, a), Array::of(test.type, b), count},
        {1, 2});
  }
}

void unary(const OperationTest& test, const Arguments& reals,
           const std::function<double(double)>& function) {
  for (const int count : kCounts) {
    const Doubles x = operand(test.type, count, 0);
    const Doubles y = generate(count, [&](int64_t i) { return function(x[i]); });
    Arguments arguments{exactly(Array::of(test.type, y)), Array::of(test.type, x), count};
    arguments.insert(arguments.end(), reals.begin(), reals.end());
    test.expect(arguments, {1});
  }
}

double pass_if_positive(double dy, double y) { return y > 0 ? dy : 0; }

void scale(const OperationTest& test) {
  unary(test, {0.1}, [factor = rounded(test.type, 0.1)](double x) { return x * factor; });
}

void clamp(const OperationTest& test) {
  unary(test, {-0.3, 0.6},
        [low = rounded(test.type, -0.3), high = rounded(test.type, 0.6)](double x) {
          return x < low ? low : x > high ? high : x;
        });
}

void relu(const OperationTest& test) {
  unary(test, {}, [](double x) { return x < 0 ? 0 : x; });
}

void add_bias(const OperationTest& test) {
  for (const auto& [rows, columns] :
       {std::array{0, 3}, {3, 0}, {1, 1}, {7, 10}, {300, 257}, {1031, 1021}}) {
    const Doubles x = operand(test.type, int64_t{rows} * columns, 0);
    const Doubles bias = operand(test.type, columns, 1);
    const Doubles y =
        generate(std::ssize(x), [&](int64_t i) { return x[i] + bias[i % bias.size()]; });
    test.expect({exactly(Array::of(test.type, y)), Array::of(test.type, x),
                 Array::of(test.type, bias), rows, columns},
                {1});
  }
}

}  // namespace

std::vector<Reference> arithmetic_references() {
  using plugin::kFloats;
  return {{LKS_OP_ADD, kFloats, binary<std::plus{}>},
          {LKS_OP_SUBTRACT, kFloats, binary<std::minus{}>},
          {LKS_OP_MULTIPLY, kFloats, binary<std::multiplies{}>},
          {LKS_OP_DIVIDE, kFloats, binary<std::divides{}>},
          {LKS_OP_SCALE, kFloats, scale},
          {LKS_OP_CLAMP, kFloats, clamp},
          {LKS_OP_ADD_BIAS, kFloats, add_bias},
          {LKS_OP_RELU, kFloats, relu},
          {LKS_OP_RELU_BACKWARD, kFloats, binary<pass_if_positive>}};
}

}  // namespace lockstep::check
