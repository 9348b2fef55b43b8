// Frozen at version 1: never edit this file to follow a change.
//
// A training job on any backend and up to 3 ranks. Its arguments are a folder and a model file.
//
// With no checkpoint in the folder, it suspends itself in the middle of an epoch and of an
// accumulation. With that checkpoint, it finishes, and compares its parameters with the file's.
#include <cmath>
#include <filesystem>
#include <numeric>

#include <lockstep/callback.hpp>
#include <lockstep/data_loader.hpp>
#include <lockstep/dataset.hpp>
#include <lockstep/evaluation.hpp>
#include <lockstep/gradient_scaler.hpp>
#include <lockstep/layers.hpp>
#include <lockstep/lockstep.hpp>
#include <lockstep/metrics.hpp>
#include <lockstep/model.hpp>
#include <lockstep/monitoring.hpp>
#include <lockstep/optimizers.hpp>
#include <lockstep/parameters.hpp>
#include <lockstep/reporting.hpp>
#include <lockstep/samplers.hpp>
#include <lockstep/trainer.hpp>
#include <lockstep/tuning.hpp>

#include "expect.hpp"

namespace {

namespace fs = std::filesystem;
using namespace lockstep;  // NOLINT(google-build-using-namespace)
using Indices = std::vector<std::int64_t>;

constexpr std::int64_t kSamples = 40;
constexpr std::int64_t kEpochs = 4;
constexpr std::int64_t kSuspendedAt = 7;  // Of 20 steps.

// Of 3 inputs, the one at the label stands out.
struct Peaks : Dataset {
  std::int64_t size() const override { return kSamples; }
  Batch fetch(const Samples& samples) const override {
    std::vector<float> inputs;
    Indices labels;
    for (const std::int64_t index : samples.indices) {
      RandomStream random = samples.random(index);
      labels.push_back(index % 3);
      for (int i = 0; i < 3; ++i)
        inputs.push_back(static_cast<float>(random.next_below(16) + (i == index % 3 ? 32 : 0)) /
                         32);
    }
    return {tensor(samples.runtime(), inputs, {std::ssize(labels), 3}),
            tensor(samples.runtime(), labels)};
  }
};

struct Shift : Layer {
  explicit Shift(const Runtime& runtime) : offset(zeros(runtime, {3})) {}
  Parameters parameters() const override { return {{"offset", offset}}; }
  Tensor forward(const Tensor& x, Pass& /*pass*/, std::any& /*saved*/) const override {
    return add_bias(x, offset);
  }
  Tensor backward(const Tensor& dy, const std::any& /*saved*/, Gradients& gradients,
                  bool /*needs_dx*/) const override {
    gradients.add("offset", [&](const Tensor& term) { sum(dy, 0, into(term)); });
    return dy;
  }
  Tensor offset;
};

struct Labelled : Model {
  explicit Labelled(Sequential network) : inner(std::move(network)) {}
  Parameters parameters() const override { return inner.parameters(); }
  Outputs forward(const Batch& batch, Pass& pass) const override {
    EXPECT(pass.precision == Type::f32 && batch.inputs.shape()[0] == batch.targets.elements());
    return inner.forward(batch, pass);
  }
  void backward(const Outputs& outputs, double factor, Gradients& gradients) const override {
    inner.backward(outputs, factor, gradients);
  }
  State save() const override { return "saved"; }
  void load(const State& saved) override { label = saved.as<std::string>(); }
  Classifier inner;
  std::string label;
};

struct Averaging : Optimizer {
  explicit Averaging(const Parameters& own) : Optimizer("averaging", 0.1, own) {}
  void update(const std::string& /*name*/, const Tensor& parameter, const Tensor& gradient,
              State& state) override {
    state = state.is_null() ? copy(gradient) : scale(add(state.as<Tensor>(), gradient), 0.5);
    subtract(parameter, scale(state.as<Tensor>(), rate()), into(parameter));
  }
};

struct Count : Metric {
  State reset(const Runtime& /*runtime*/) const override { return 0; }
  void update(State& tally, const Shard& shard, const Outputs& outputs) const override {
    EXPECT(outputs.losses.elements() == std::ssize(shard.samples.indices));
    merge(tally, outputs.predictions.elements());
  }
  void merge(State& tally, const State& later) const override {
    tally = tally.as<int>() + later.as<int>();
  }
  Metrics compute(const State& tally) const override { return {{"count", tally.as<double>()}}; }
};

struct Tally : Callback {
  std::string name() const override { return "tally"; }
  std::vector<Hook> hooks() override {
    return {{TrainEvent::train_batch_begin,
             [this](Trainer&, const EventInfo& info) { samples += info.batch().size; }},
            {TrainEvent::train_batch_end, [this](Trainer&) { ++thirds; }, every(3)},
            {TrainEvent::before_optimizers_step, [](Trainer& trainer, const EventInfo& info) {
               EXPECT(info.optimizers().size() == 3 && trainer.gradients().size() == 5);
             }}};
  }
  State save() const override { return {{"samples", samples}, {"thirds", thirds}}; }
  void load(const State* saved) override {
    EXPECT(saved != nullptr);
    samples = saved->at("samples").as<std::int64_t>();
    thirds = saved->at("thirds").as<int>();
  }
  std::int64_t samples = 0;
  int thirds = 0;
};

struct Backwards : Sampler {
  Sampling sampling() const override { return Sampling::repeatable; }
  Indices order(EpochInfo epoch) override {
    Indices indices(epoch.samples);
    std::iota(indices.rbegin(), indices.rend(), 0);
    return indices;
  }
};

void loaders(const Communicator& world) {
  const TensorDataset data(ones(world.runtime(), {4, 1}, Type::u8), {}, 0.5);
  const DataLoader loader(data, {.batch = 3, .drop_last = true, .prefetch = 0});
  Epoch epoch(world, loader.with_sampler(std::make_shared<Backwards>()),
              {.number = 1, .shards = 3});
  const GlobalBatch first = epoch.next().value_or(GlobalBatch{});
  EXPECT(first.indices == Indices{3, 2, 1} && first.shards.at(0).batch.inputs.item() == 0.5);
  EXPECT(epoch.batches() == 1 && !epoch.next());

  const Indices lengths{4, 1, 3, 2};
  const EpochInfo info{4, 0, RandomStream(1, "order")};
  using Batches = std::vector<Indices>;
  EXPECT(fixed_batches(sequential_sampler(), 3)->batches(info) == Batches{{0, 1, 2}, {3}});
  EXPECT(budgeted_batches(sorted_sampler(lengths), lengths, 4)->batches(info) ==
         Batches{{1, 3}, {2}, {0}});
  EXPECT(random_sampler()->order(info) == Indices{2, 0, 1, 3});
  EXPECT(bucketed_sampler(lengths, 2)->order(info) == Indices{1, 3, 0, 2});
}

// Other processors and backends round differently.
void expect_close(const Parameters& values, const Parameters& expected) {
  EXPECT(values.size() == expected.size());
  for (const auto& [name, value] : values) {
    const Tensor error = subtract(value, expected.at(name));
    EXPECT(max(multiply(error, error)).item() < 1e-8);
  }
}

void run(const fs::path& folder, const fs::path& expected) {
  Env env({.seed = 11});
  const Communicator world = join(env);
  loaders(world);

  const Peaks data;
  const Linear hidden(env, "hidden", 3, 6);
  const Linear out(env, "out", 6, 3);
  const Shift shift(env);
  Labelled model(Sequential(hidden, ReLU(), Dropout(0.25), out, shift));
  AdamW adamw({.rate = 0.1, .epsilon = 1e-4}, hidden.parameters());
  Sgd sgd({.rate = 0.5, .momentum = 0.9, .weight_decay = 0.01}, out.parameters());
  Averaging averaging(shift.parameters());
  const auto tally = std::make_shared<Tally>();
  const auto timer = std::make_shared<Timer>();
  const Monitor monitor{"loss", Better::lower};
  int gains = 0;

  Trainer trainer(
      world, model, {adamw, sgd, averaging}, DataLoader(data, {.batch = 8}),
      {.epochs = kEpochs,
       .shards = 3,
       .accumulate = 2,
       .scaler = ScalerOptions{.initial = 4, .interval = 2},
       .validation = {{.data = data, .metrics = {accuracy_metric(), std::make_shared<Count>()}}},
       .checkpoints = {.folder = folder, .every_epochs = 0, .keep_last = 1},
       .functions = {{TrainEvent::train_batch_end, "suspend", [](Trainer& t) { t.suspend(); },
                      once(kSuspendedAt)}},
       .callbacks = {tally, timer, rate_schedule(4, cosine_decay(0.5)), clip_by_norm(0.5),
                     named("by value", clip_by_value(0.25)), early_stopping(monitor, 3),
                     load_best_model(monitor),
                     on_better_metric(monitor, [&](Trainer&) { ++gains; }),
                     extra_evaluation({data, "extra", Mode::test}),
                     metrics_log(folder / "metrics.jsonl"), progress(ProgressStyle::none)}});
  double loss = 0;
  trainer.on(TrainEvent::evaluate_end, "loss",
             [&](Trainer&, const EventInfo& info) { loss = info.evaluation().metrics.at("loss"); });
  const TrainState state = trainer.fit();

  EXPECT(state.outcome == TrainOutcome::finished && state.resumed_from_step == kSuspendedAt);
  EXPECT(state.epochs == kEpochs && state.steps == trainer.planned_steps() && state.updates == 10);
  EXPECT(trainer.calls(TrainEvent::train_batch_end) == 20 && model.label == "saved");
  EXPECT(tally->samples == kEpochs * kSamples && tally->thirds == 6 && gains == 3);
  EXPECT(trainer.scaler().scale() == 128 && timer->seconds().at("train") > 0);
  EXPECT(state.metrics.at("count") == kSamples && state.metrics.at("extra/accuracy") > 0.8);
  EXPECT(state.metrics.at("loss") == loss && linear_decay(0.5)(1) == 0.5);
  EXPECT(sgd.state_of("out.bias").at("velocity").as<Tensor>().elements() == 3);

  trainer.save_model(folder / "model.safetensors");
  world.barrier();
  expect_close(load_safetensors(env, folder / "model.safetensors"),
               load_safetensors(env, expected));

  assign(shift.parameters(), {{"offset", tensor(env, std::vector<float>{0, 0, 1000})}});
  EXPECT(trainer.evaluate({data, "shifted"}).metrics.at("shifted/accuracy") < 0.5);
  trainer.load_model(expected);
  const Evaluation result = evaluate(world, model, {.data = data, .mode = Mode::predict});
  const Indices predictions = result.predictions.to_vector<std::int64_t>();
  int correct = 0;
  for (int index = 0; index < kSamples; ++index) correct += predictions.at(index) == index % 3;
  EXPECT(correct > 30);
  env.close();
}

}  // namespace

int main(int count, char** arguments) {
  return count != 3 ? 2 : status_of([&] { run(arguments[1], arguments[2]); });
}
