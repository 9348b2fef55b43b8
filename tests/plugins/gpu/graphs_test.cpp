#include <lockstep/detail/recorder.hpp>

#include "plugins/gpu/simulated.hpp"

namespace lockstep::test {
namespace {

class GpuGraphs : public OnSimulatedGpus {
 protected:
  static Variables with_graphs(const std::string& simulate = "") {
    return with(simulate, {{"LOCKSTEP_SIMHIP_GRAPHS", "true"}});
  }
};
INSTANTIATE_TEST_SUITE_P(On, GpuGraphs, simulated_backends(), backend_name);

// The reference job, but narrower.
struct SmallJob {
  SmallJob(const Runtime& env, std::int64_t samples, double dropout = 0)
      : data(cast(uniform(env, {samples, 7}, 0, 255), Type::u8),
             cast(uniform(env, {samples}, 0, 3), Type::i64), 1.0 / 255),
        model(Sequential(Linear(env, "a", 7, 6), ReLU(), Dropout(dropout), Linear(env, "b", 6, 5),
                         ReLU(), Linear(env, "c", 5, 3))) {}

  const TensorDataset data;
  Classifier model;
};

TEST_P(GpuGraphs, ASteadyStepMakesAtMostTenCallsAndNeverWaits) {
  const auto program = [] {
    const Env env;
    SmallJob job(env, 960);
    Sgd sgd({.momentum = 0.9});
    Trainer trainer(join(env), job.model, sgd, {job.data, {.batch_size = 16}},
                    {.progress = ProgressStyle::none});
    std::map<std::string, std::int64_t> counts;
    const auto count = [&](int sign) {
      sim::set("held", 0);
      env.wait();
      for (const char* name : {"calls", "graph_launches", "synchronizations"})
        counts[name] += sign * sim::get(name);
      sim::set("held", sign < 0 ? 1 : 0);  // A step that waited for the device would never end.
    };
    trainer.on(TrainEvent::train_batch_end, "first", [&](const Trainer&) { count(-1); }, once(40));
    trainer.on(TrainEvent::train_batch_end, "last", [&](const Trainer&) { count(1); }, once(50));
    trainer.fit();
    EXPECT_EQ(counts["graph_launches"], 10);
    EXPECT_LE(counts["calls"], 10 * 10);
    EXPECT_EQ(counts["synchronizations"], 0);
  };
  EXPECT_STATUS(in_new_process(program, with_graphs()), 0);
}

// The rate, the draws and the last batch's shape change, and callbacks read and write in between.
std::vector<float> train_through_changes(const Options& options) {
  Env env(options);
  SmallJob job(env, 16 * 6 + 5, 0.2);
  AdamW optimizer({.lr = 0.01});
  Trainer trainer(join(env), job.model, optimizer, {job.data, {.batch_size = 16}},
                  {.epochs = 3,
                   .callbacks = {rate_schedule(4, cosine_decay())},
                   .progress = ProgressStyle::none});
  std::vector<float> seen;
  std::vector<Tensor> kept;
  trainer.on(
      TrainEvent::before_optimizers_step, "halve",
      [&](Trainer& self) {
        const Tensor& gradient = self.gradients().at("b.weight");
        seen.push_back(sum(scale(gradient, 0.5, into(gradient))).item());
      },
      every(3));
  trainer.on(
      TrainEvent::train_batch_begin, "keep",
      [&](Trainer&, const EventInfo& info) {
        kept.push_back(info.batch().shards.front().batch.inputs);
      },
      every(4));
  trainer.fit();
  for (const auto& [name, parameter] : job.model.parameters()) kept.push_back(parameter);
  for (const Tensor& each : kept) std::ranges::copy(each.to_vector(), std::back_inserter(seen));
  env.close();
  return seen;
}

TEST_P(GpuGraphs, GiveTheCpusBitsWhateverChangesBetweenSteps) {
  const auto rank = [] {
    EXPECT_EQ(train_through_changes({}), train_through_changes({.backend = "cpu", .device = 0}));
    EXPECT_GT(sim::get("graph_launches"), 20);
  };
  for (const int ranks : {1, 3}) EXPECT_STATUS(on_ranks(ranks, rank, with_graphs()), 0);
}

TEST_P(GpuGraphs, NeedNoGradientForEachShardOfALargeLayer) {
  const auto program = [] {
    const auto trained = [](const Options& options) {
      const Env env(options);
      const TensorDataset data(uniform(env, {45, 512}), zeros(env, {45}, Type::i64));
      Classifier model(Sequential(Linear(env, "a", 512, 512)));
      Sgd sgd({});
      Trainer(join(env), model, sgd, {data, {.batch_size = 45}},
              {.shards = 45, .progress = ProgressStyle::none})
          .fit();
      return model.parameters().at("a.weight").to_vector();
    };
    EXPECT_TRUE(trained({}) == trained({.backend = "cpu", .device = 0}));
  };
  const Variables little{{"LOCKSTEP_SIMCUDA_GRAPHS", "false"},  // A recording keeps its results.
                         {"LOCKSTEP_SIMCUDA_SCRATCH_KIB", "64"},
                         {"LOCKSTEP_SIMHIP_SCRATCH_KIB", "64"}};
  EXPECT_STATUS(in_new_process(program, with("memory=40000000", little)), 0);
}

TEST_P(GpuGraphs, AreUsedByDefaultOnlyOnCuda) {
  const auto program = [] {
    std::ignore = train_through_changes({});
    EXPECT_EQ(sim::get("graph_launches") > 0, is_cuda());
  };
  EXPECT_STATUS(in_new_process(program, with()), 0);
}

TEST_P(GpuGraphs, ReportALabelOutOfRangeInALaterStep) {
  const auto program = [] {
    const Env env;
    const bool has_graphs = is_cuda();
    Indices labels(64);
    labels[50] = 9;
    const TensorDataset data(ones(env, {64, 3}), tensor(env, labels));
    Classifier model(Sequential(Linear(env, "a", 3, 2)));
    Sgd sgd({});
    Trainer trainer(join(env), model, sgd,
                    {data, {.batch_size = 8, .sampler = sequential_sampler()}},
                    {.progress = ProgressStyle::none});
    EXPECT_ERROR(trainer.fit(), invalid_argument, "label 9", "2 classes",
                 has_graphs ? "step" : "softmax_cross_entropy");
    EXPECT_EQ(sim::get("graph_launches") > 0, has_graphs);
  };
  EXPECT_STATUS(in_new_process(program, with()), 0);
}

// The simulator ends the process if one is destroyed while it runs.
TEST_P(GpuGraphs, AreReplacedWhenThereAreTooManyOrTheyHaveChangedTooOften) {
  const auto program = [] {
    const Env env;
    detail::Recorder recorder(env);
    const Tensor x = zeros(env, {1}, Type::i64);
    const auto record = [&](int calls, int value) {
      const detail::Recorder::Scope recording(&recorder);
      for (int i = 0; i < calls; ++i) fill(x, value);
    };
    for (int value = 0; value < 1000; ++value) record(10, value);
    EXPECT_EQ(x.item<std::int64_t>(), 999);
    EXPECT_EQ(sim::get("graphs"), 2);
    sim::set("held", 1);
    for (int step = 0; step < 100; ++step) record(11 + step / 2, step);
    sim::set("held", 0);
    EXPECT_EQ(x.item<std::int64_t>(), 99);
    EXPECT_GT(sim::get("graphs"), 50);
  };
  EXPECT_STATUS(in_new_process(program, with_graphs()), 0);
}

}  // namespace
}  // namespace lockstep::test
