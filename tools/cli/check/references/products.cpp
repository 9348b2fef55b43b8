// The definitions of the matrix products.
#include <algorithm>
#include <array>
#include <cmath>

#include <lockstep/plugin/operations.h>

#include "check/operation_test.hpp"

namespace lockstep::check {
namespace {

// A[m][k] and B[k][n], in that layout whatever the call's.
struct Factors {
  int64_t m;
  int64_t n;
  int64_t k;
  Doubles a;
  Doubles b;

  [[nodiscard]] float chain(int64_t row, int64_t column, int64_t begin, int64_t end) const {
    float sum = 0;
    for (int64_t p = begin; p < end; ++p)
      sum = std::fma(single(a[row * k + p]), single(b[p * n + column]), sum);
    return sum;
  }

  // The tolerance is `bound` times the sum of the terms' magnitudes.
  [[nodiscard]] Argument product(double bound, int64_t shards = 1) const {
    Doubles ideal(m * n);
    Doubles tolerances(m * n);
    for (int64_t row = 0; row < m; ++row) {
      for (int64_t p = 0; p < k; ++p) {
        for (int64_t column = 0; column < n; ++column) {
          const double term = a[row * k + p] * b[p * n + column];
          ideal[row * n + column] += term;
          tolerances[row * n + column] += bound * std::abs(term);
        }
      }
    }
    const Doubles exact = generate(m * n, [&](int64_t i) {
      std::vector<float> chains(shards);
      for (int64_t shard = 0; shard < shards; ++shard)
        chains[shard] = chain(i / n, i % n, k / shards * shard, k / shards * (shard + 1));
      return tree_sum(std::move(chains));
    });
    return near(Array::of(LKS_F32, exact), ideal, tolerances);
  }
};

Factors factors_of(lks_type type, int64_t m, int64_t n, int64_t k) {
  return {m, n, k, noise(type, m * k, 1), noise(type, k * n, 2)};
}

Array laid_out(lks_type type, const Doubles& matrix, int64_t rows, int64_t columns,
               bool is_transposed) {
  if (!is_transposed) return Array::of(type, matrix);
  return Array::of(type, generate(rows * columns, [&](int64_t i) {
                     return matrix[i % rows * columns + i / rows];
                   }));
}

double bound_of(const OperationTest& test, int64_t k) {
  return static_cast<double>(k + 1) * (test.type == LKS_F32 ? 0x1p-23 : 0x1p-22);
}

Arguments product_call(const OperationTest& test, const Factors& given, const Argument& result,
                       int flips) {
  const auto& [m, n, k, a, b] = given;
  return {result,
          laid_out(test.type, a, m, k, flips % 2 == 1),
          laid_out(test.type, b, k, n, flips >= 2),
          m,
          n,
          k,
          flips % 2 == 1,
          flips >= 2};
}

void expect_in_all_layouts(const OperationTest& test, const Factors& given, double bound) {
  const Argument result = given.product(bound);
  for (const int flips : {0, 1, 2, 3}) test.expect(product_call(test, given, result, flips));
}

// Matrix units that round their inputs serve only large, even shapes, where the tolerance of many
// terms would hide them. So each element has one term here.
void expect_all_digits(const OperationTest& test) {
  constexpr int64_t kEdge = 512;
  Factors given{kEdge, kEdge, kEdge, noise(test.type, kEdge * kEdge, 1), Doubles(kEdge * kEdge)};
  const Doubles terms = noise(test.type, kEdge, 2);
  const auto depth_of = [](int64_t column) { return column * 37 % kEdge; };
  for (int64_t column = 0; column < kEdge; ++column)
    given.b[depth_of(column) * kEdge + column] = terms[column];
  const Doubles ideal = generate(kEdge * kEdge, [&](int64_t i) {
    return given.a[i / kEdge * kEdge + depth_of(i % kEdge)] * terms[i % kEdge] + 0.0;
  });
  const Doubles tolerances = generate(
      kEdge * kEdge, [&](int64_t i) { return bound_of(test, kEdge) * std::abs(ideal[i]); });
  test.expect_once(
      product_call(test, given, near(Array::of(LKS_F32, ideal), ideal, tolerances), 0));
}

// What only the arithmetic defines: a chain that ends in -0, subnormal sums, and sums that a double
// would round to a tie.
void expect_exact_edges(const OperationTest& test) {
  constexpr double kAny = kInfinity;
  expect_in_all_layouts(test, {3, 5, 3, Doubles(9, 0x1p-100), Doubles(15, -0x1p-100)}, kAny);
  Factors tiny = factors_of(test.type, 7, 18, 21);
  for (Doubles* matrix : {&tiny.a, &tiny.b}) {
    for (double& value : *matrix) value *= 0x1p-68;
  }
  expect_in_all_layouts(test, tiny, kAny);
  const Factors tie{1, 1, 2, {1 + 0x1p-23, 1 + 0x1p-23}, {1, 0x1p-24 - 0x1p-47}};
  expect_in_all_layouts(test, tie, kAny);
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
                                {17, 21, 4099},
                                {128, 128, 260},
                                {290, 270, 70}}) {
    Factors given = factors_of(test.type, m, n, k);
    if (k == 19) {  // An overflow must reach the result, even through a zero.
      given.a.front() = given.b.back() = 0;
      given.a.back() = given.b.front() = kInfinity;
      given.a[k] = kOddNaN;
    }
    expect_in_all_layouts(test, given, bound_of(test, k));
  }

  // A long chain could lose a term within its tolerance. Small whole numbers add up exactly.
  for (const auto& [m, n, k] : {std::array{18, 33, 4099}, {2, 3, 70'001}}) {
    Factors whole = factors_of(test.type, m, n, k);
    for (Doubles* matrix : {&whole.a, &whole.b}) {
      for (double& value : *matrix) value = std::ceil(2 * value + 2);
    }
    const Argument result = whole.product(0);
    for (const int flips : {0, 3}) test.expect_once(product_call(test, whole, result, flips));
  }
  const Factors wide = factors_of(test.type, 1031, 1021, 3);
  test.expect_once(product_call(test, wide, wide.product(bound_of(test, 3)), 2));
  if (test.type != LKS_F32) return;
  // Backends choose their tiles by the size of the result.
  for (const auto& [m, n, k] : {std::array{388, 356, 68}, {772, 708, 36}, {2052, 1924, 12}}) {
    const Factors given = factors_of(test.type, m, n, k);
    const Argument result = given.product(bound_of(test, k));
    for (const int flips : {0, 1, 2, 3}) test.expect_once(product_call(test, given, result, flips));
  }
  expect_all_digits(test);
  if (test.keeps_arithmetic) expect_exact_edges(test);
}

void matmul_shards(const OperationTest& test) {
  for (const auto& [m, n, k, shards] : {std::array{3, 2, 0, 2},
                                        {0, 2, 3, 2},
                                        {5, 7, 9, 1},
                                        {10, 128, 32, 4},
                                        {130, 7, 5, 7},
                                        {67, 131, 1, 22},
                                        {20, 70, 700, 3},
                                        {256, 784, 16, 2}}) {
    const int64_t depth = int64_t{k} * shards;
    const Factors given = factors_of(test.type, m, n, depth);
    test.expect({given.product((k + shards) * 0x1p-23, shards),
                 laid_out(test.type, given.a, m, depth, true), Array::of(test.type, given.b), m, n,
                 k, shards});
  }
}

}  // namespace

std::vector<Reference> product_references() {
  return {{LKS_OP_MATMUL, plugin::kF32, matmul},
          {LKS_OP_MATMUL_MIXED, plugin::kHalves, matmul, false},
          {LKS_OP_MATMUL_SHARDS, plugin::kF32, matmul_shards, false}};
}

}  // namespace lockstep::check
