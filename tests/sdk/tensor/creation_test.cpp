#include <Random123/philox.h>

#include <numbers>

#include "support/values.hpp"

namespace lockstep::test {
namespace {

using Creation = WithEnv;

TEST_F(Creation, FillsCopiesAndSlicesEveryType) {
  for (const Type type : kTypes) {
    const Tensor x = ones(env, {5, 7}, type);
    fill(x.slice(1, 3), 2.75);
    copy(zeros(env, {7}, type), into(x[4]));
    const Doubles rows{1, 2.75, 2.75, 1, 0};
    EXPECT_TRUE(is_exactly(copy(x), [&](auto i) { return rows[i / 7]; }));
    EXPECT_EQ(values_in(copy(ones(env, {0, 3}, type))), Doubles{});
  }
}

TEST_F(Creation, FillKeepsEveryBitOfALongInteger) {
  const Tensor x = empty(env, {}, Type::i64);
  fill(x, (std::int64_t{1} << 62) + 1);
  EXPECT_EQ(x.item<std::int64_t>(), (std::int64_t{1} << 62) + 1);
}

TEST_F(Creation, CastsBetweenAllTypes) {
  Doubles values = noise(300, 1, 300);
  values.insert(values.end(), {NAN, INFINITY, -INFINITY, 1e10, -1e10, 1e-7, 1e-40, 65'519, 65'520,
                               1 + 0x1p-11 + 0x1p-40, 0x1p31, 1e300});
  for (const Type from : kTypes) {
    const Tensor x = make(values, from);
    for (const Type to : kTypes) {
      EXPECT_TRUE(is_exactly(cast(x, to), [&](auto i) { return rounded(values[i], from); }))
          << "from " << to_string(from);
    }
  }
}

TEST_F(Creation, GathersRowsOfEveryType) {
  const Indices rows{4, 0, 4, 2};
  for (const Type type : kTypes) {
    for (const int columns : {0, 1, 3, 16, 784}) {
      const Doubles values = noise(std::int64_t{6} * columns, 1, 200);
      const Tensor table = tensor_of(env, values, {6, columns}, type).slice(1, 6);
      EXPECT_TRUE(is_exactly(gather_rows(table, tensor(env, rows)), [&](auto i) {
        return values[(1 + rows[i / columns]) * columns + i % columns];
      }));
    }
  }
}

TEST_F(Creation, AnIndexOutOfRangeFailsTheGatherAlone) {
  const Tensor table = ones(env, {3, 2});
  for (const std::int64_t wrong : {std::int64_t{-1}, std::int64_t{3}, std::int64_t{1} << 40}) {
    EXPECT_ERROR(gather_rows(table, tensor(env, Indices{0, wrong})).wait(), invalid_argument,
                 "gather_rows", "index " + std::to_string(wrong), "3 rows");
  }
  EXPECT_EQ(sum(table).item(), 6);
}

// The u of operations.h, on the generator of Philox's authors.
double unit(const RandomPosition& start, std::int64_t i) {
  const auto low = [](std::uint64_t number) { return static_cast<std::uint32_t>(number); };
  const std::uint64_t counter = start.counter + i / 4;
  const philox4x32_ctr_t words = philox4x32_R(
      10, {{low(counter), low(counter >> 32U), low(start.stream), low(start.stream >> 32U)}},
      {{low(start.key), low(start.key >> 32U)}});
  return std::ldexp(words.v[i % 4] >> 8U, -24);
}

// The counter crosses 32 bits within each test.
constexpr RandomPosition kStart{0xFEDCBA9876543210, 0x8000000100000002, 0xFFFFFF00};
constexpr int kDraws = 40'003;

TEST_F(Creation, UniformValuesAreThoseOfPhilox) {
  const Tensor x = empty(env, {kDraws});
  RandomStream random(kStart);
  fill_uniform(x, random, -2, 1);
  EXPECT_TRUE(is_exactly(x, [](auto i) { return -2 + rounded(3 * unit(kStart, i), Type::f32); }));
  EXPECT_EQ(random.position().counter, kStart.counter + (kDraws + 3) / 4);
}

TEST_F(Creation, UniformValuesStayBelowTheUpperBound) {
  EXPECT_EQ(max(uniform(env, {1000}, 1, 1 + 0x1p-23)).item(), 1);
  EXPECT_EQ(values_in(uniform(env, {2}, 3, 3)), (Doubles{3, 3}));
}

TEST_F(Creation, NormalValuesAreThoseOfBoxAndMuller) {
  const Tensor x = empty(env, {kDraws});
  RandomStream random(kStart);
  fill_normal(x, random, 1, 2);
  const auto expected = [](std::int64_t i) {
    const double radius = std::sqrt(-2 * std::log(1 - unit(kStart, i / 2 * 2)));
    const double angle = 2 * std::numbers::pi * unit(kStart, i / 2 * 2 + 1);
    return 1 + 2 * radius * (i % 2 == 0 ? std::cos(angle) : std::sin(angle));
  };
  EXPECT_TRUE(is_near(x, expected, [](auto) { return 3e-5; }));
}

TEST_F(Creation, DropoutDropsWherePhiloxSays) {
  const Doubles values = noise(kDraws, 1);
  for (const double probability : {0.0, 0.25, 1.0}) {
    RandomStream random(kStart);
    const double gain = rounded(1 / (1 - probability), Type::f32);
    EXPECT_TRUE(is_exactly(dropout(make(values), probability, random), [&](auto i) {
      return unit(kStart, i) < probability ? 0 : values[i] * gain;
    }));
  }
}

TEST_F(Creation, TheDefaultStreamMovesOnAndFollowsTheSeed) {
  const auto draw = [](const Runtime& runtime) { return values_in(normal(runtime, {5})); };
  const Doubles first = draw(env);
  EXPECT_NE(draw(env), first);
  EXPECT_EQ(draw(Env({.seed = 0})), first);
  EXPECT_NE(draw(Env({.seed = 1})), first);
}

}  // namespace
}  // namespace lockstep::test
