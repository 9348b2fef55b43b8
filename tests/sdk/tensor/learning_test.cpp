#include "support/values.hpp"

namespace lockstep::test {
namespace {

using Learning = WithEnv;

TEST_F(Learning, BiasAndReluAreExact) {
  for (const Type type : {Type::f32, Type::f64}) {
    for (const auto& [rows, width] : {std::pair{0, 3}, {3, 0}, {1, 1}, {7, 10}, {300, 257}}) {
      const int columns = width;
      const Doubles a = noise(std::int64_t{rows} * columns, 1);
      const Doubles b = noise(std::int64_t{rows} * columns, 2);
      const Doubles bias = noise(columns, 3);
      const Tensor x = tensor_of(env, a, {rows, columns}, type);
      EXPECT_TRUE(is_exactly(add_bias(x, make(bias, type)),
                             [&](auto i) { return a[i] + bias[i % columns]; }));
      EXPECT_TRUE(is_exactly(relu(x), [&](auto i) { return std::max(a[i], 0.0); }));
      EXPECT_TRUE(is_exactly(relu_backward(tensor_of(env, b, x.shape(), type), relu(x)),
                             [&](auto i) { return a[i] > 0 ? b[i] : 0; }));
    }
  }
}

TEST_F(Learning, ReluKeepsANaN) { EXPECT_TRUE(std::isnan(relu(make({NAN})).item())); }

void check_cross_entropy(const Runtime& env, const Doubles& logits, const Indices& labels,
                         std::int64_t classes) {
  Doubles log_sums;
  for (auto row = logits.begin(); row != logits.end(); row += classes) {
    const double peak = *std::max_element(row, row + classes);
    double total = 0;
    std::for_each(row, row + classes, [&](double logit) { total += std::exp(logit - peak); });
    log_sums.push_back(peak + std::log(total));
  }
  const Tensor x = tensor_of(env, logits, {std::ssize(labels), classes});
  const auto loss = [&](auto row) { return log_sums[row] - logits[row * classes + labels[row]]; };
  EXPECT_TRUE(is_near(softmax_cross_entropy(x, tensor(env, labels)), loss,
                      [&](auto row) { return 1e-5 * (1 + loss(row)); }));
  const auto gradient = [&](auto i) {
    const double wanted = i % classes == labels[i / classes] ? 1 : 0;
    return 0.5 * (std::exp(logits[i] - log_sums[i / classes]) - wanted);
  };
  EXPECT_TRUE(is_near(softmax_cross_entropy_backward(x, tensor(env, labels), 0.5), gradient,
                      [](auto) { return 0.5e-5; }));
}

TEST_F(Learning, CrossEntropyMatchesTheReference) {
  for (const auto& [rows, classes] : {std::pair{0, 4}, {3, 1}, {33, 10}, {9, 65}, {20, 3000}}) {
    Indices labels(rows);
    for (int row = 0; row < rows; ++row) labels[row] = row * 157 % classes;
    for (const float bound : {1.0F, 20.0F, 1e4F}) {
      check_cross_entropy(env, noise(std::int64_t{rows} * classes, 1, bound), labels, classes);
    }
  }
}

TEST_F(Learning, ALogitOfMinusInfinityIsAnImpossibleClass) {
  check_cross_entropy(env, {-INFINITY, 1, 2, 3, -INFINITY, -INFINITY}, {1, 0}, 3);
}

TEST_F(Learning, ANaNLogitShowsInTheLossOfItsRowAlone) {
  const Tensor logits = tensor_of(env, {0, NAN, 0, 0}, {2, 2});
  const Doubles losses = values_in(softmax_cross_entropy(logits, tensor(env, Indices{0, 0})));
  EXPECT_TRUE(std::isnan(losses[0]));
  EXPECT_NEAR(losses[1], std::log(2), 1e-6);
}

TEST_F(Learning, ALabelOutOfRangeFailsTheInstruction) {
  const Tensor logits = zeros(env, {2, 3});
  EXPECT_ERROR(softmax_cross_entropy(logits, tensor(env, Indices{0, 3})).wait(), invalid_argument,
               "softmax_cross_entropy", "label 3 of row 1", "3 classes");
  EXPECT_ERROR(softmax_cross_entropy_backward(logits, tensor(env, Indices{-1, 0}), 1).wait(),
               invalid_argument, "label -1 of row 0");
}

constexpr int kWeights = 1003;

TEST_F(Learning, SgdIsExact) {
  const auto f32 = [](double value) { return rounded(value, Type::f32); };
  for (const double decay : {0.0, 0.01}) {
    Doubles weights = noise(kWeights, 0);
    Doubles velocities(kWeights);
    const Tensor weight = make(weights);
    const Tensor velocity = make(velocities);
    for (unsigned step = 1; step <= 4; ++step) {
      const Doubles gradients = noise(kWeights, step);
      sgd_step(weight, velocity, make(gradients), {0.05, 0.9, decay});
      for (int i = 0; i < kWeights; ++i) {
        const double gradient = f32(gradients[i] + f32(f32(decay) * weights[i]));
        velocities[i] = f32(f32(f32(0.9) * velocities[i]) + gradient);
        weights[i] = f32(weights[i] - f32(f32(0.05) * velocities[i]));
      }
    }
    EXPECT_EQ(values_in(weight), weights);
    EXPECT_EQ(values_in(velocity), velocities);
  }
}

TEST_F(Learning, AdamWFollowsLoshchilovAndHutter) {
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
