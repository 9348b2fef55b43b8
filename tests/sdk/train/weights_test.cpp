#include <numeric>

#include "sdk/train/jobs.hpp"

namespace lockstep::test {
namespace {

using enum TrainEvent;

// A sample is a value and a weight. The loss, and its gradient, is the weighted mean of the values.
class WeightedMean final : public Model {
 public:
  WeightedMean(const Runtime& runtime, Type type) : parameter_(zeros(runtime, {}, type)) {}

  [[nodiscard]] Parameters parameters() const override { return {{"x", parameter_}}; }

  [[nodiscard]] Outputs forward(const Batch& batch, Pass& /*pass*/) const override {
    const Doubles weights = values_in(batch.targets);
    const Doubles values = values_in(batch.inputs);
    const double weight = std::reduce(weights.begin(), weights.end());
    const double mean =
        std::inner_product(values.begin(), values.end(), weights.begin(), 0.0) / weight;
    return {.losses = tensor_of(parameter_.runtime(), {mean}, {}), .weight = weight};
  }

  void backward(const Outputs& outputs, double factor, Gradients& gradients) const override {
    gradients.add("x", [&](const Tensor& term) {
      cast(scale(outputs.losses, factor), term.type(), into(term));
    });
  }

 private:
  Tensor parameter_;
};

class Recording final : public Optimizer {
 public:
  Recording() : Optimizer("recording", 1) {}

  Doubles gradients;

 private:
  void update(const std::string& /*name*/, const Tensor& parameter, const Tensor& gradient,
              State& /*state*/) override {
    EXPECT_EQ(gradient.type(), parameter.type());
    gradients.push_back(values_in(gradient).at(0));
  }
};

void train_on_random_weights(const Communicator& world, unsigned seed) {
  std::mt19937 random(seed);
  const auto draw = [&](int least, int most) {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  const int samples = draw(1, 30);
  const int batch = draw(1, 12);
  const int accumulate = draw(1, 2);
  const Doubles values = noise(samples, seed);
  Doubles weights(samples);
  for (double& weight : weights) weight = std::max(0, draw(-6, 9)) * 0.5;
  const auto mean_of = [&](int begin, int end) {
    end = std::min(end, samples);
    return std::inner_product(values.begin() + begin, values.begin() + end, weights.begin() + begin,
                              0.0) /
           std::reduce(weights.begin() + begin, weights.begin() + end);
  };

  const Runtime& runtime = world.runtime();
  const TensorDataset data(tensor_of(runtime, values, {samples}),
                           tensor_of(runtime, weights, {samples}));
  const DataLoader loader(data, {.batch = batch, .sampler = sequential_sampler()});
  WeightedMean model(runtime, seed % 3 == 0 ? Type::f64 : Type::f32);
  Recording optimizer;
  const TrainState state = Trainer(world, model, optimizer, loader,
                                   quiet({.shards = draw(world.size(), 7),
                                          .accumulate = accumulate,
                                          .validation = {{loader}}}))
                               .fit();
  ASSERT_EQ(optimizer.gradients.size(), (samples + batch - 1) / batch / accumulate);
  for (int first = 0; const double gradient : optimizer.gradients) {
    const double right = mean_of(first, first + batch * accumulate);
    EXPECT_NEAR(gradient, std::isnan(right) ? 0 : right, 1e-6) << "seed " << seed;
    first += batch * accumulate;
  }
  if (std::isnan(mean_of(0, samples))) return;
  EXPECT_NEAR(state.metrics.at("train_loss"), mean_of(0, samples), 1e-6) << "seed " << seed;
  EXPECT_NEAR(state.metrics.at("loss"), mean_of(0, samples), 1e-6) << "seed " << seed;
}

class WeightsOnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Of, WeightsOnRanks, testing::Values(1, 3));

TEST_P(WeightsOnRanks, GiveTheGradientAndTheLossesOfTheWholeBatch) {
  const auto rank = [] {
    Job job;
    for (unsigned seed = 0; seed < 15; ++seed) train_on_random_weights(job.world, seed);
    job.env.close();
  };
  EXPECT_STATUS(on_ranks(GetParam(), rank), 0);
}

class Weights : public testing::Test, protected Job {};

TEST_F(Weights, OfAnUnfinishedAccumulationAreInTheCheckpoint) {
  const TemporaryFolder folder;
  const TensorDataset two(tensor_of(env, {1, 5}, {2}), tensor_of(env, {3, 1}, {2}));
  WeightedMean mean(env, Type::f32);
  Recording optimizer;
  for (const std::int64_t steps : {1, 2}) {
    const TrainOptions options{.max_steps = steps, .accumulate = 2, .checkpoints = {folder.path()}};
    const TrainState state =
        Trainer(world, mean, optimizer, {two, {.batch = 1}}, quiet(options)).fit();
    if (steps == 2) EXPECT_EQ(state.metrics.at("train_loss"), 2);
  }
  EXPECT_EQ(optimizer.gradients, Doubles{2});
}

TEST_F(Weights, BelowZeroAreRefused) {
  const TensorDataset one(tensor_of(env, {1}, {1}), tensor_of(env, {-2}, {1}));
  WeightedMean mean(env, Type::f32);
  EXPECT_ERROR(Trainer(world, mean, sgd, one, quiet()).fit(), invalid_argument, "weight -2");
}

TEST_F(Weights, NarrowGradientsAreSummedInF32AndRoundedOnce) {
  Doubles values = noise(96, 5, 0.5);
  for (double& value : values) value = rounded(value + 1, Type::bf16);
  const TensorDataset many(tensor_of(env, values, {96}), ones(env, {96}));
  WeightedMean mean(env, Type::bf16);
  Recording optimizer;
  Trainer(world, mean, optimizer, {many, {.batch = 12}}, quiet({.shards = 12, .accumulate = 8}))
      .fit();
  EXPECT_EQ(optimizer.gradients,
            Doubles{rounded(std::reduce(values.begin(), values.end()) / 96, Type::bf16)});
}

}  // namespace
}  // namespace lockstep::test
