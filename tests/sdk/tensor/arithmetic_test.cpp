#include "support/values.hpp"

namespace lockstep::test {
namespace {

using Arithmetic = WithEnv;

// Empty, around the widths of vectors, and more than one piece of parallel work.
constexpr std::array kLengths{0, 1, 15, 16, 17, 1000, 70'001};

TEST_F(Arithmetic, OnElementsIsExact) {
  for (const Type type : {Type::f32, Type::f64}) {
    for (const int length : kLengths) {
      const Doubles a = noise(length, 1);
      const Doubles b = noise(length, 2);
      const Tensor x = make(a, type);
      const Tensor y = make(b, type);
      EXPECT_TRUE(is_exactly(add(x, y), [&](auto i) { return a[i] + b[i]; }));
      EXPECT_TRUE(is_exactly(subtract(x, y), [&](auto i) { return a[i] - b[i]; }));
      EXPECT_TRUE(is_exactly(multiply(x, y), [&](auto i) { return a[i] * b[i]; }));
      EXPECT_TRUE(is_exactly(divide(x, y), [&](auto i) { return a[i] / b[i]; }));
      EXPECT_TRUE(is_exactly(scale(x, 0.1), [&](auto i) { return a[i] * rounded(0.1, type); }));
    }
  }
}

TEST_F(Arithmetic, KeepsSubnormalsInfinitiesAndNaNs) {
  const Doubles a{0x1p-149, INFINITY, NAN, 0, 1};
  const Doubles b{0x1p-149, -INFINITY, 1, 0, 0};
  EXPECT_TRUE(is_exactly(add(make(a), make(b)), [&](auto i) { return a[i] + b[i]; }));
  EXPECT_TRUE(is_exactly(divide(make(a), make(b)), [&](auto i) { return a[i] / b[i]; }));
}

TEST_F(Arithmetic, WorksInPlaceOnAnUnalignedSliceAndTouchesNothingElse) {
  const Doubles a = noise(100, 1);
  const Tensor whole = make(a);
  const Tensor part = whole.slice(3, 70);
  add(part, part, into(part));
  EXPECT_TRUE(is_exactly(whole, [&](auto i) { return i >= 3 && i < 70 ? 2 * a[i] : a[i]; }));
}

void check_product(const Runtime& env, int m, int n, int k, Transpose transpose) {
  const bool flip_a = transpose == Transpose::a || transpose == Transpose::both;
  const bool flip_b = transpose == Transpose::b || transpose == Transpose::both;
  const Doubles a = noise(std::int64_t{m} * k, 1);
  const Doubles b = noise(std::int64_t{k} * n, 2);
  Doubles product(static_cast<std::size_t>(m) * n);
  Doubles magnitude(product.size());
  for (int i = 0; i < m * n; ++i) {
    for (int j = 0; j < k; ++j) {
      const double term =
          a[flip_a ? j * m + i / n : i / n * k + j] * b[flip_b ? i % n * k + j : j * n + i % n];
      product[i] += term;
      magnitude[i] += std::abs(term);
    }
  }
  const Tensor c = empty(env, {m, n});
  fill(c, NAN);
  matmul(tensor_of(env, a, flip_a ? Shape{k, m} : Shape{m, k}),
         tensor_of(env, b, flip_b ? Shape{n, k} : Shape{k, n}), transpose, into(c));
  EXPECT_TRUE(is_near(
      c, [&](auto i) { return product[i]; },
      [&](auto i) { return (k + 1) * 0x1p-23 * magnitude[i]; }))
      << "k " << k << ", transpose " << static_cast<int>(transpose);
}

TEST_F(Arithmetic, MatmulMatchesTheReference) {
  const std::vector<std::array<int, 3>> sizes{
      {1, 1, 1},   {0, 3, 2},     {3, 0, 2},     {3, 2, 0},    {1, 70, 33},
      {70, 1, 33}, {32, 10, 128}, {67, 131, 19}, {5, 7, 1100}, {290, 270, 130}};
  for (const auto& [m, n, k] : sizes) {
    for (const auto transpose : {Transpose::none, Transpose::a, Transpose::b, Transpose::both}) {
      check_product(env, m, n, k, transpose);
    }
  }
}

void check_reductions(const Runtime& env, Type type, int outer, int length, int inner) {
  Doubles values = noise(std::int64_t{outer} * length * inner, 3);
  for (double& value : values) value = std::min(value, 0.875);  // So that the greatest is a tie.
  Doubles sums(static_cast<std::size_t>(outer) * inner);
  Doubles greatest(sums.size(), -2);
  Doubles places(sums.size());
  for (int i = 0; i < std::ssize(values); ++i) {
    const int output = i / (length * inner) * inner + i % inner;
    sums[output] += values[i];
    if (values[i] > greatest[output]) places[output] = i / inner % length;
    greatest[output] = std::max(greatest[output], values[i]);
  }
  const Tensor x = tensor_of(env, values, {outer, length, inner}, type);
  // Far below the promised bound, which a lost element of a long sum would still meet.
  const double tolerance = (type == Type::f32 ? 2e-6 : 1e-14) * length;
  EXPECT_TRUE(is_near(sum(x, 1), [&](auto i) { return sums[i]; }, [&](auto) { return tolerance; }));
  EXPECT_EQ(values_in(max(x, 1)), greatest);
  EXPECT_EQ(values_in(argmax(x, -2)), places);
}

TEST_F(Arithmetic, ReductionsMatchTheReference) {
  const std::vector<std::array<int, 3>> sizes{
      {1, 1, 1},       {33, 10, 1},   {1, 32, 257},   {3, 5, 7}, {2, 1000, 1},
      {1, 140'003, 1}, {2, 600, 130}, {1, 40'000, 2}, {0, 4, 3}, {3, 4, 0}};
  for (const auto& [outer, length, inner] : sizes) {
    for (const Type type : {Type::f32, Type::f64})
      check_reductions(env, type, outer, length, inner);
  }
}

TEST_F(Arithmetic, ReductionsWithoutAnAxisGiveOneValue) {
  const Tensor x = tensor_of(env, {1, 9, 3, 4, 9, 6}, {2, 3});
  EXPECT_EQ(sum(x).shape(), Shape());
  EXPECT_EQ(sum(x).item(), 32);
  EXPECT_EQ(max(x).item(), 9);
  EXPECT_EQ(argmax(x).item<std::int64_t>(), 1);
  EXPECT_EQ(values_in(sum(empty(env, {0, 2}), 0)), (Doubles{0, 0}));
}

TEST_F(Arithmetic, TheFirstNaNIsTheGreatestValue) {
  Doubles values(100'000, -INFINITY);
  EXPECT_EQ(argmax(make(values)).item<std::int64_t>(), 0);
  values[5] = INFINITY;
  values[70'000] = values[90'000] = NAN;
  EXPECT_TRUE(std::isnan(max(make(values)).item()));
  EXPECT_EQ(argmax(make(values)).item<std::int64_t>(), 70'000);
}

}  // namespace
}  // namespace lockstep::test
