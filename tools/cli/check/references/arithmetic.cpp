// The definitions of arithmetic on elements, matrix products and reductions, in double precision.
// One +, -, * or / of floats, done in double and then rounded, gives the float's own result.
#include <array>
#include <cmath>
#include <limits>

#include <lockstep/plugin/operations.h>

#include "check/operation_test.hpp"

namespace lockstep::check {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Empty, around the widths of vectors, and more than one piece of parallel work.
constexpr std::array kCounts{0, 1, 17, 1000, 70'001};

// Noise. If there is room, the two operands start with every pair of awkward values.
Doubles operand(lks_type type, int64_t count, int which) {
  const double least = type == LKS_F32 ? 0x1p-149 : 0x1p-1074;
  const std::array awkward{0.0, -0.0, 1.0, least, -1000 * least, kInfinity, -kInfinity, kNaN};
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
  for (const auto& [rows, columns] : {std::array{0, 3}, {3, 0}, {1, 1}, {7, 10}, {300, 257}}) {
    const Doubles x = operand(test.type, int64_t{rows} * columns, 0);
    const Doubles bias = operand(test.type, columns, 1);
    const Doubles y =
        generate(std::ssize(x), [&](int64_t i) { return x[i] + bias[i % bias.size()]; });
    test.expect({exactly(Array::of(test.type, y)), Array::of(test.type, x),
                 Array::of(test.type, bias), rows, columns},
                {1});
  }
}

void multiply_matrices(const OperationTest& test, int64_t m, int64_t n, int64_t k, bool flip_a,
                       bool flip_b) {
  Doubles a = noise(test.type, m * k, 1);
  Doubles b = noise(test.type, k * n, 2);
  if (k == 19) {  // An overflow must reach the result, even through a zero.
    a.front() = b.back() = 0;
    a.back() = b.front() = kInfinity;
  }
  const double bound = static_cast<double>(k + 1) * (test.type == LKS_F32 ? 0x1p-23 : 0x1p-22);
  Doubles c(m * n);
  Doubles tolerances(m * n);
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t j = 0; j < k; ++j) {
      for (int64_t column = 0; column < n; ++column) {
        const double term =
            a[flip_a ? j * m + row : row * k + j] * b[flip_b ? column * k + j : j * n + column];
        c[row * n + column] += term;
        tolerances[row * n + column] += bound * std::abs(term);
      }
    }
  }
  test.expect({near(LKS_F32, c, tolerances), Array::of(test.type, a), Array::of(test.type, b), m, n,
               k, flip_a, flip_b});
}

void matmul(const OperationTest& test) {
  for (const auto& [m, n, k] : {std::array{1, 1, 1},
                                {0, 3, 2},
                                {3, 0, 2},
                                {3, 2, 0},
                                {1, 70, 33},
                                {70, 1, 33},
                                {32, 10, 128},
                                {30, 130, 259},
                                {67, 131, 19},
                                {5, 7, 1100},
                                {128, 128, 260},
                                {290, 270, 130}}) {
    for (const int flips : {0, 1, 2, 3})
      multiply_matrices(test, m, n, k, flips % 2 == 1, flips >= 2);
  }
}

// Calls body(x, outer, length, inner) for shapes that are short and long along each axis.
void for_shapes(lks_type type,
                const std::function<void(Doubles, int64_t, int64_t, int64_t)>& body) {
  for (const auto& [outer, length, inner] : {std::array{1, 1, 1},
                                             {33, 10, 1},
                                             {1, 32, 257},
                                             {3, 5, 7},
                                             {2, 1000, 1},
                                             {1, 140'003, 1},
                                             {2, 600, 130},
                                             {1, 40'000, 2},
                                             {0, 4, 3},
                                             {3, 4, 0}}) {
    body(noise(type, int64_t{outer} * length * inner, 3), outer, length, inner);
  }
}

void sum(const OperationTest& test) {
  const auto expect = [&](const Doubles& x, int64_t outer, int64_t length, int64_t inner,
                          double epsilon) {
    std::vector<long double> sums(outer * inner);
    Doubles tolerances(outer * inner);
    for (int64_t i = 0; i < outer * length * inner; ++i) {
      const int64_t output = i / inner / std::max<int64_t>(length, 1) * inner + i % inner;
      sums[output] += x[i];
      tolerances[output] += static_cast<double>(length) * epsilon * std::abs(x[i]);
    }
    test.expect({near(test.type, {sums.begin(), sums.end()}, tolerances), Array::of(test.type, x),
                 outer, length, inner});
  };
  expect({}, 2, 0, 3, 0);
  for_shapes(test.type, [&](Doubles x, int64_t outer, int64_t length, int64_t inner) {
    expect(x, outer, length, inner, test.type == LKS_F32 ? 0x1p-23 : 0x1p-52);
    // A long sum could lose an element within its tolerance. Small whole numbers add up exactly.
    for (double& value : x) value = std::ceil(4 * value + 4);
    expect(x, outer, length, inner, 0);
  });
}

template <bool GivesPlaces>
void greatest(const OperationTest& test) {
  const auto expect = [&](const Doubles& x, int64_t outer, int64_t length, int64_t inner) {
    Doubles values(outer * inner, -kInfinity);
    Doubles places(outer * inner);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t output = i / (length * inner) * inner + i % inner;
      if (x[i] <= values[output] || std::isnan(values[output])) continue;
      values[output] = x[i];
      const int64_t place = i / inner % length;
      places[output] = static_cast<double>(place);
    }
    test.expect({exactly(GivesPlaces ? Array::of(LKS_I64, places) : Array::of(test.type, values)),
                 Array::of(test.type, x), outer, length, inner});
  };
  for_shapes(test.type, [&](Doubles x, int64_t outer, int64_t length, int64_t inner) {
    for (double& value : x) value = std::min(value, 0.875) - 2;  // Ties, and all below 0.
    expect(x, outer, length, inner);
  });
  Doubles x(200'000, -kInfinity);
  x[5] = kInfinity;
  x[70'000] = x[90'000] = kNaN;
  expect(x, 2, 100'000, 1);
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
          {LKS_OP_RELU_BACKWARD, kFloats, binary<pass_if_positive>},
          {LKS_OP_MATMUL, plugin::kF32, matmul},
          {LKS_OP_MATMUL_MIXED, plugin::kHalves, matmul, false},
          {LKS_OP_SUM, kFloats, sum},
          {LKS_OP_MAX, kFloats, greatest<false>},
          {LKS_OP_ARGMAX, kFloats, greatest<true>}};
}

}  // namespace lockstep::check
