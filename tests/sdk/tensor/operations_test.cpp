// That each function reaches its operation with the right arguments. `lockstep check` tests the
// operations themselves.
#include <cmath>

#include <lockstep/plugin/philox.h>

#include "support/values.hpp"

namespace lockstep::test {
namespace {

class Operations : public WithEnv {
 protected:
  const Tensor x = tensor_of(env, {1, -2, 3, 4, 9, -6}, {2, 3});
};

TEST_F(Operations, OnElements) {
  for (const Type type : {Type::f32, Type::f64}) {
    const Tensor a = make({6, -1}, type);
    const Tensor b = make({2, 4}, type);
    EXPECT_EQ(values_in(add(a, b)), (Doubles{8, 3}));
    EXPECT_EQ(values_in(subtract(a, b)), (Doubles{4, -5}));
    EXPECT_EQ(values_in(multiply(a, b)), (Doubles{12, -4}));
    EXPECT_EQ(values_in(divide(a, b)), (Doubles{3, -0.25}));
    EXPECT_EQ(values_in(scale(a, 0.5)), (Doubles{3, -0.5}));
    EXPECT_EQ(values_in(clamp(a, 1, 5)), (Doubles{5, 1}));
    EXPECT_EQ(values_in(relu(a)), (Doubles{6, 0}));
    EXPECT_EQ(values_in(relu_backward(b, a)), (Doubles{2, 0}));
  }
  EXPECT_EQ(values_in(add_bias(x, make({10, 20, 30}))), (Doubles{11, 18, 33, 14, 29, 24}));
  EXPECT_EQ(values_in(relu(empty(env, {0, 3}))), Doubles{});
}

TEST_F(Operations, WorkInPlaceOnASlice) {
  const Tensor part = x.reshape({6}).slice(1, 4);
  add(part, part, into(part));
  EXPECT_EQ(values_in(x), (Doubles{1, -4, 6, 8, 9, -6}));
}

TEST_F(Operations, MatmulTakesEitherSideTransposedAndSumsHalvesInF32) {
  for (const Type type : {Type::f32, Type::f16, Type::bf16}) {
    const Tensor a = cast(x, type);
    const Tensor column = tensor_of(env, {1, 2}, {2, 1}, type);
    EXPECT_EQ(values_in(matmul(column.reshape({1, 2}), a)), (Doubles{9, 16, -9}));
    EXPECT_EQ(values_in(matmul(a, column, Transpose::a)), (Doubles{9, 16, -9}));
    EXPECT_EQ(values_in(matmul(a, a, Transpose::b)), (Doubles{14, -32, -32, 133}));
    EXPECT_EQ(matmul(a, column.reshape({1, 2}), Transpose::both).shape(), (Shape{3, 1}));
    EXPECT_EQ(matmul(ones(env, {1, 4099}, type), ones(env, {4099, 1}, type)).item<float>(), 4099);
  }
}

TEST_F(Operations, ReduceAlongAnAxisOrAll) {
  EXPECT_EQ(values_in(sum(x, 0)), (Doubles{5, 7, -3}));
  EXPECT_EQ(values_in(max(x, -1)), (Doubles{3, 9}));
  EXPECT_EQ(values_in(argmax(x.reshape({1, 2, 3}), 1)), (Doubles{1, 1, 0}));
  EXPECT_EQ(sum(x).shape(), Shape());
  EXPECT_EQ(sum(x).item(), 9);
  EXPECT_EQ(argmax(x).item<std::int64_t>(), 4);
  EXPECT_EQ(values_in(sum(empty(env, {0, 2}), 0)), (Doubles{0, 0}));
}

TEST_F(Operations, FillCopyAndSliceEveryType) {
  for (const Type type : kTypes) {
    const Tensor y = ones(env, {5, 7}, type);
    fill(y.slice(1, 3), 2.75);
    copy(zeros(env, {7}, type), into(y[4]));
    const Doubles rows{1, 2.75, 2.75, 1, 0};
    EXPECT_TRUE(is_exactly(copy(y), [&](auto i) { return rows[i / 7]; }));
    EXPECT_EQ(values_in(copy(ones(env, {0, 3}, type))), Doubles{});
  }
  const Tensor y = empty(env, {}, Type::i64);
  fill(y, (std::int64_t{1} << 62) + 1);
  EXPECT_EQ(y.item<std::int64_t>(), (std::int64_t{1} << 62) + 1);
}

TEST_F(Operations, CastAndGather) {
  EXPECT_EQ(values_in(cast(x, Type::u8)), (Doubles{1, 0, 3, 4, 9, 0}));
  EXPECT_EQ(values_in(gather_rows(x, tensor(env, Indices{1, 1, 0}))),
            (Doubles{4, 9, -6, 4, 9, -6, 1, -2, 3}));
}

TEST_F(Operations, AnIndexOrLabelOutOfRangeFailsItsInstructionAlone) {
  EXPECT_ERROR(gather_rows(x, tensor(env, Indices{0, -1})).wait(), invalid_argument, "gather_rows",
               "index -1", "2 rows");
  EXPECT_ERROR(softmax_cross_entropy(x, tensor(env, Indices{0, 3})).wait(), invalid_argument,
               "softmax_cross_entropy", "label 3 of row 1", "3 classes");
  EXPECT_EQ(sum(x).item(), 9);
}

TEST_F(Operations, DrawAtTheStreamsPlaceAndMoveItOn) {
  constexpr RandomPosition kStart{1, 2, 3};
  const auto unit = [](std::uint64_t block, std::int64_t i) -> double {
    return lks_unit_float(lks_philox(1, 2, block).words[i]);
  };
  RandomStream random(kStart);
  const Tensor y = empty(env, {3});
  fill_uniform(y, random, 0, 2);
  EXPECT_TRUE(is_exactly(y, [&](auto i) { return 2 * unit(3, i); }));
  EXPECT_TRUE(is_exactly(dropout(ones(env, {4}), 0.5, random),
                         [&](auto i) { return unit(4, i) < 0.5 ? 0 : 2; }));
  fill_normal(y, random, 10, 2);
  EXPECT_NEAR(y[0].item(),
              10 + 2 * std::sqrt(-2 * std::log(1 - unit(5, 0))) * std::cos(2 * M_PI * unit(5, 1)),
              1e-4);
  EXPECT_EQ(random.position().counter, 6);
}

TEST_F(Operations, TheDefaultStreamMovesOnAndFollowsTheSeed) {
  const auto draw = [](const Runtime& runtime) { return values_in(normal(runtime, {5})); };
  const Doubles first = draw(env);
  EXPECT_NE(draw(env), first);
  EXPECT_EQ(draw(Env({.seed = 0})), first);
  EXPECT_NE(draw(Env({.seed = 1})), first);
}

TEST_F(Operations, CrossEntropy) {
  const Tensor logits = zeros(env, {1, 4});
  const Tensor labels = tensor(env, Indices{2});
  EXPECT_NEAR(softmax_cross_entropy(logits, labels).item(), std::log(4), 1e-5);
  EXPECT_TRUE(is_near(
      softmax_cross_entropy_backward(logits, labels, 4), [](auto i) { return i == 2 ? -3 : 1; },
      [](auto) { return 4e-5; }));
}

TEST_F(Operations, Sgd) {
  const Tensor weight = make({8});
  const Tensor velocity = make({2});
  sgd_step(weight, velocity, make({1}), {.rate = 0.125, .momentum = 0.5, .weight_decay = 0.25});
  EXPECT_EQ(velocity.item(), 4);
  EXPECT_EQ(weight.item(), 7.5);
}

TEST_F(Operations, AdamWFollowsLoshchilovAndHutter) {
  constexpr int kWeights = 100;
  const AdamWOptions options{.rate = 0.01, .epsilon = 1e-3, .weight_decay = 0.1};
  Doubles weights = noise(kWeights, 0);
  Doubles firsts(kWeights);
  Doubles seconds(kWeights);
  const Tensor weight = make(weights);
  const Tensor first = make(firsts);
  const Tensor second = make(seconds);
  for (int step = 1; step <= 10; ++step) {
    const Doubles gradients = noise(kWeights, step);
    adamw_step(weight, first, second, make(gradients), step, options);
    for (int i = 0; i < kWeights; ++i) {
      firsts[i] = 0.9 * firsts[i] + 0.1 * gradients[i];
      seconds[i] = 0.999 * seconds[i] + 0.001 * gradients[i] * gradients[i];
      const double mean = firsts[i] / (1 - std::pow(0.9, step));
      const double square = seconds[i] / (1 - std::pow(0.999, step));
      weights[i] -= 0.01 * (mean / (std::sqrt(square) + 1e-3) + 0.1 * weights[i]);
    }
  }
  EXPECT_TRUE(is_near(weight, [&](auto i) { return weights[i]; }, [](auto) { return 2e-6; }));
}

}  // namespace
}  // namespace lockstep::test
