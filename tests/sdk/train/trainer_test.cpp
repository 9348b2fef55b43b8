#include <numeric>
#include <set>

#include "support/ranks.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

constexpr int kSamples = 23;

// Two classes, by the sign of the first input.
TensorDataset signs(const Runtime& runtime) {
  const Doubles inputs = noise(std::int64_t{kSamples} * 3, 1);
  Indices labels;
  for (std::size_t i = 0; i < inputs.size(); i += 3) labels.push_back(inputs[i] > 0 ? 1 : 0);
  return {tensor_of(runtime, inputs, {kSamples, 3}), tensor(runtime, labels)};
}

TrainOptions quiet(std::int64_t epochs, Batching batching, const Dataset* validation = nullptr) {
  return {epochs, batching, validation, ProgressStyle::none};
}

class Training : public WithEnv {
 protected:
  Doubles weights() const { return values_in(model.parameters().at("fc.weight")); }

  const Communicator world = join(env);
  const TensorDataset data = signs(env);
  const Classifier model{Sequential(Linear(env, "fc", 3, 2))};
  Sgd sgd{{.rate = 0.5}};
};

TEST_F(Training, AStepFollowsTheMeanGradientOfTheWholeBatch) {
  Indices all(kSamples);
  std::iota(all.begin(), all.end(), 0);
  Pass pass{Mode::train, RandomStream(0, "unused")};
  const Outputs outputs = model.forward(data.fetch(tensor(env, all), pass.random), pass);
  Gradients gradients(model.parameters());
  model.backward(outputs, 1.0 / kSamples, gradients);
  const Doubles gradient = values_in(gradients.of("fc.weight"));
  const Doubles before = weights();

  // The shards are uneven, and some are empty.
  Trainer trainer(world, model, sgd, data, quiet(1, {.batch = 100, .shards = 30}));
  const TrainState& state = trainer.fit();
  EXPECT_TRUE(is_near(
      model.parameters().at("fc.weight"), [&](auto i) { return before[i] - 0.5 * gradient[i]; },
      [](auto) { return 1e-6; }));
  EXPECT_NEAR(state.loss.item(), sum(outputs.losses).item() / kSamples, 1e-6);
  EXPECT_NEAR(state.epoch_loss, state.loss.item(), 1e-6);
}

class Recording final : public Dataset {
 public:
  explicit Recording(const Dataset& data) : data_(data) {}
  [[nodiscard]] std::int64_t size() const override { return data_.size(); }
  [[nodiscard]] Batch fetch(const Tensor& indices, const RandomStream& epoch) const override {
    streams.insert(epoch.position().key);
    for (const std::int64_t index : indices.to_vector<std::int64_t>()) seen.push_back(index);
    return data_.fetch(indices, epoch);
  }

  mutable Indices seen;
  mutable std::set<std::uint64_t> streams;

 private:
  const Dataset& data_;
};

TEST_F(Training, EachEpochTakesEverySampleOnceInANewOrder) {
  const Recording recording(data);
  Trainer(world, model, sgd, recording, quiet(2, {.batch = 10})).fit();
  ASSERT_EQ(recording.seen.size(), 2 * kSamples);
  Indices sorted(kSamples);
  std::iota(sorted.begin(), sorted.end(), 0);
  const Indices first(recording.seen.begin(), recording.seen.begin() + kSamples);
  const Indices second(recording.seen.begin() + kSamples, recording.seen.end());
  EXPECT_TRUE(std::ranges::is_permutation(first, sorted));
  EXPECT_TRUE(std::ranges::is_permutation(second, sorted));
  EXPECT_NE(first, sorted);
  EXPECT_NE(first, second);
  EXPECT_EQ(recording.streams.size(), 2);
}

TEST_F(Training, AdamWLearnsAndEvaluationCountsEachSampleOnce) {
  AdamW adamw({.rate = 0.2});
  Trainer trainer(world, model, adamw, data, quiet(20, {.batch = 7}, &data));
  const Evaluation before = evaluate(world, model, data);
  const Evaluation after = trainer.fit().evaluation.value_or(Evaluation{});
  EXPECT_EQ(after.samples, kSamples);
  EXPECT_EQ(after.accuracy, 1);
  EXPECT_LT(after.loss, before.loss / 4);
}

TEST_F(Training, EventsFireInOrderAndAreFiltered) {
  Trainer trainer(world, model, sgd, data, quiet(1, {.batch = 12}, &data));
  std::string order;
  for (int event = 0; event <= static_cast<int>(TrainEvent::train_end); ++event) {
    trainer.on(static_cast<TrainEvent>(event), "log",
               [&order, event](const Trainer&) { order += std::to_string(event); });
  }
  trainer.on(TrainEvent::train_batch_end, "second", [&](const Trainer&) { order += "!"; }, once(2));
  trainer.fit();
  EXPECT_EQ(order, "012323!4567");
}

TEST_F(Training, AListenerThatThrowsIsNamed) {
  Trainer trainer(world, model, sgd, data, quiet(1, {}));
  trainer.on(TrainEvent::train_batch_end, "mine",
             [](const Trainer&) { throw std::runtime_error("no luck"); });
  EXPECT_ERROR(trainer.fit(), failed, "mine", "train_batch_end", "no luck");
}

TEST_F(Training, ALabelOutOfRangeEndsItWithTheCause) {
  const TensorDataset wrong(ones(env, {2, 3}), tensor(env, Indices{0, 2}));
  EXPECT_ERROR(Trainer(world, model, sgd, wrong, quiet(1, {})).fit(), invalid_argument, "label 2");
}

TEST_F(Training, WrongOptionsAreNamed) {
  EXPECT_ERROR(Trainer(world, model, sgd, data, quiet(1, {.batch = 0})), invalid_setting, "batch");
  EXPECT_ERROR(Trainer(world, model, sgd, data, quiet(-1, {})), invalid_setting, "epochs is -1");
  EXPECT_ERROR(TensorDataset(ones(env, {2, 3}), ones(env, {3})), invalid_argument, "[2, 3]", "[3]");
}

TEST(TrainingOnRanks, StopsIfTheyDisagreeOnASetting) {
  const auto rank = [] {
    const Env env({.seed = own_rank()});
    const TensorDataset data = signs(env);
    const Classifier model(Sequential(Linear(env, "fc", 3, 2)));
    Sgd sgd({});
    EXPECT_ERROR(Trainer(join(env), model, sgd, data, quiet(1, {})).fit(), invalid_setting,
                 "disagree on seed", "rank 1 has 1");
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

TEST(TrainingOnRanks, StartsFromTheParametersOfRankZero) {
  const auto rank = [] {
    Env env;
    const Communicator world = join(env);
    const TensorDataset data = signs(env);
    const Classifier model(Sequential(Linear(env, "fc", 3, 2)));
    const Tensor weight = model.parameters().at("fc.weight");
    fill(weight, world.rank());
    AdamW adamw({});
    Trainer(world, model, adamw, data, quiet(2, {.batch = 5})).fit();
    const Tensor all = world.all_gather(weight);
    EXPECT_EQ(values_in(all[0]), values_in(all[1]));
    env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

TEST(TrainingOnRanks, StopsIfTheirOptimisersDiffer) {
  const auto rank = [] {
    const Env env;
    const TensorDataset data = signs(env);
    const Classifier model(Sequential(Linear(env, "fc", 3, 3)));
    Sgd sgd({.weight_decay = 0.1 * own_rank()});
    EXPECT_ERROR(Trainer(join(env), model, sgd, data, quiet(1, {})).fit(), invalid_setting,
                 "ranks 0 and 1", "fc.bias");
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

}  // namespace
}  // namespace lockstep::test
