#include <csignal>

#include "sdk/train/jobs.hpp"

namespace lockstep::test {
namespace {

using enum TrainEvent;

class Training : public testing::Test, protected Job {
 protected:
  // What one step over all the samples should make of the weights.
  [[nodiscard]] Doubles after_one_step() const {
    Pass pass{Mode::train, RandomStream(0, "unused")};
    const Batch all = Epoch(world, batches(kSamples), {.shards = 1})
                          .next()
                          .value_or(GlobalBatch())
                          .shards.at(0)
                          .batch;
    Gradients gradients(model.parameters());
    model.backward(model.forward(all, pass), 1.0 / kSamples, gradients);
    Parameters moved;
    for (const auto& [name, parameter] : model.parameters())
      moved[name] = subtract(parameter, scale(gradients.of(name), 0.5));
    return values_in(moved);
  }

  void expect_weights_near(const Doubles& expected, double tolerance) const {
    EXPECT_TRUE(is_near(
        tensor(env, weights()), [&](auto i) { return expected[i]; },
        [&](auto) { return tolerance; }));
  }
};

TEST_F(Training, AStepFollowsTheMeanGradientOfTheWholeBatch) {
  const Doubles expected = after_one_step();
  const double loss = evaluate(world, model, {data}).metrics.at("loss");
  // The shards are uneven, and some are empty.
  const TrainState state = Trainer(world, model, sgd, batches(100), quiet({.shards = 30})).fit();
  expect_weights_near(expected, 1e-6);
  EXPECT_NEAR(state.loss.item(), loss, 1e-6);
  EXPECT_NEAR(state.metrics.at("train_loss"), loss, 1e-6);
}

TEST_F(Training, AccumulationWeighsAShortBatchByItsSamples) {
  const Doubles expected = after_one_step();
  const TrainState state = Trainer(world, model, sgd, batches(10), quiet({.accumulate = 3})).fit();
  expect_weights_near(expected, 1e-6);
  EXPECT_EQ(state.steps, 3);
  EXPECT_EQ(state.updates, 1);
  EXPECT_EQ(state.samples, kSamples);
}

TEST_F(Training, GradientsAreUnscaledAndWritableBeforeTheStep) {
  const Doubles expected = after_one_step();
  Sgd slower({.rate = 0.25});
  Trainer trainer(world, model, slower, batches(12),
                  quiet({.accumulate = 2, .scaler = ScalerOptions{}}));
  trainer.on(before_optimizers_step, "double", [](Trainer& self) {
    for (const auto& [name, gradient] : self.gradients()) scale(gradient, 2, into(gradient));
  });
  trainer.on(after_backward, "too early",
             [](Trainer& self) { EXPECT_ERROR(self.gradients(), invalid_argument, "only from"); });
  trainer.fit();
  expect_weights_near(expected, 1e-6);
  EXPECT_EQ(slower.state_of("fc.bias").at("velocity").as<Tensor>().shape(), Shape{2});
}

TEST_F(Training, SeveralOptimisersHaveTheirOwnParametersAndTheRestStay) {
  const Linear first(env, "a", 3, 3);
  const Linear fixed(env, "b", 3, 3);
  const Linear last(env, "c", 3, 2);
  Classifier deep(Sequential(first, fixed, last));
  const Doubles before = values_in(fixed.parameters());
  Sgd plain({.rate = 0.1}, first.parameters());
  AdamW adamw({.rate = 0.2}, last.parameters());
  const TrainState state = Trainer(world, deep, {plain, adamw}, batches(7),
                                   quiet({.epochs = 20, .validation = {{data}}}))
                               .fit();
  EXPECT_EQ(state.metrics.at("accuracy"), 1);
  EXPECT_EQ(values_in(fixed.parameters()), before);
  EXPECT_EQ(adamw.state_of("c.bias").at("steps").as<int>(), 80);
  EXPECT_TRUE(adamw.state_of("a.bias").is_null());
  EXPECT_FALSE(plain.state_of("a.bias").is_null());
  EXPECT_ERROR(Trainer(world, deep, {plain, sgd}, data), invalid_argument,
               "two optimisers have \"a.bias\"");
  EXPECT_ERROR(Trainer(world, model, plain, data), invalid_argument, "no parameter of the model");
}

TEST_F(Training, HalfPrecisionStaysNearF32WithF32Weights) {
  for (const Type type : {Type::f16, Type::bf16}) {
    const Doubles expected = after_one_step();
    Sgd fresh({.rate = 0.5});
    Trainer trainer(world, model, fresh, data, quiet({.precision = type}));
    EXPECT_EQ(trainer.scaler().scale(), type == Type::f16 ? 65536 : 1);
    trainer.fit();
    expect_weights_near(expected, 2e-3);
    EXPECT_FALSE(is_near(
        tensor(env, weights()), [&](auto i) { return expected[i]; }, [](auto) { return 1e-6; }));
    EXPECT_EQ(model.parameters().at("fc.weight").type(), Type::f32);
  }
}

TEST_F(Training, ADisabledScalerPassesEverythingThrough) {
  GradientScaler scaler({.enabled = false, .interval = 1});
  const Parameters gradients{{"x", tensor_of(env, {3, INFINITY}, {2})}};
  EXPECT_TRUE(scaler.unscale(gradients));
  scaler.update(true);
  scaler.load(GradientScaler().save());
  EXPECT_EQ(scaler.scale(), 1);
  EXPECT_EQ(values_in(gradients), (Doubles{3, INFINITY}));
}

TEST_F(Training, ALimitOnStepsIsKeptExactly) {
  for (const std::int64_t limit : {0, 2, 3, 4}) {
    Trainer trainer(world, model, sgd, batches(10),
                    quiet({.epochs = 5, .max_steps = limit, .validation = {{data}}}));
    const TrainState state = trainer.fit();
    EXPECT_EQ(state.steps, limit);
    EXPECT_EQ(state.epochs, limit / 3);
    EXPECT_EQ(trainer.calls(train_batch_begin), limit);
    EXPECT_EQ(trainer.calls(fetch_data_begin), limit + (limit > 3 ? 1 : 0));
    EXPECT_EQ(trainer.calls(train_epoch_end), trainer.calls(train_epoch_begin));
    EXPECT_EQ(state.evaluated, kSamples);
  }
}

TEST_F(Training, ModelFilesAreSavedAndLoadedWithTheirEvents) {
  const TemporaryFolder folder;
  Trainer trainer(world, model, sgd, data, quiet());
  const Doubles before = weights();
  trainer.save_model(folder / "model");
  trainer.fit();
  EXPECT_ERROR(trainer.load_model(Parameters{{"fc.bias", ones(env, {2})}}), invalid_setting,
               "\"fc.weight\"", "missing");
  trainer.load_model(folder / "model");
  EXPECT_EQ(weights(), before);
  EXPECT_EQ(trainer.calls(save_model), 1);
  EXPECT_EQ(trainer.calls(load_model), 1);
}

TEST_F(Training, ALabelOutOfRangeEndsItWithTheCause) {
  const TensorDataset wrong(ones(env, {2, 3}), tensor(env, Indices{0, 2}));
  EXPECT_ERROR(Trainer(world, model, sgd, wrong, quiet()).fit(), invalid_argument, "label 2");
}

TEST_F(Training, AShortLastBatchLeavesNoShardWithOneSample) {
  const auto last_shards = [&](std::int64_t batch, Mode mode = Mode::train) {
    Epoch epoch(world, batches(batch), {.mode = mode, .first_batch = (kSamples - 1) / batch});
    const GlobalBatch last = epoch.next().value_or(GlobalBatch());
    Indices sizes;
    for (const Shard& shard : last.shards) sizes.push_back(std::ssize(shard.samples.indices));
    return sizes;
  };
  EXPECT_EQ(last_shards(8), (Indices{3, 2, 2}));
  EXPECT_EQ(last_shards(19), (Indices{2, 2}));
  EXPECT_EQ(last_shards(11), Indices{1});
  EXPECT_EQ(last_shards(15), (Indices{2, 2, 2, 2}));
  EXPECT_EQ(last_shards(4), (Indices{1, 1, 1}));
  EXPECT_EQ(last_shards(19, Mode::test), (Indices{1, 1, 1, 1}));
}

TEST(TrainingWithNoLastEpoch, ShowsNoEndInItsProgress) {
  const auto program = [] {
    Job job;
    Trainer(job.world, job.model, job.sgd, job.data, {.epochs = kNoLimit, .max_steps = 2}).fit();
  };
  const Outcome outcome = in_new_process(program, {{"LOCKSTEP_LOG_LEVEL", "debug"}});
  EXPECT_STATUS(outcome, 0);
  EXPECT_TRUE(has_all(outcome.out, {"epoch 1  1/1  loss", "\nepoch 2  0."}));
}

TEST_F(Training, WrongOptionsAreNamed) {
  const auto with = [&](const TrainOptions& options) { Trainer(world, model, sgd, data, options); };
  EXPECT_ERROR(batches(0), invalid_setting, "batch is 0");
  EXPECT_ERROR(with({.epochs = -1}), invalid_setting, "epochs is -1");
  EXPECT_ERROR(with({.accumulate = 0}), invalid_setting, "accumulate is 0");
  EXPECT_ERROR(with({.precision = Type::f64}), invalid_setting, "precision is f64");
  EXPECT_ERROR(with({.checkpoints = {.every_steps = 5}}), invalid_setting, "no folder");
  EXPECT_ERROR(with({.callbacks = {early_stopping({}, 1)}}), invalid_setting, "early_stopping",
               "validation");
  EXPECT_ERROR(TensorDataset(ones(env, {2, 3}), ones(env, {3})), invalid_argument, "[2, 3]", "[3]");
}

TEST(TrainingOnRanks, SkipsAStepTogetherWhenOneShardOverflowsF16) {
  const auto rank = [] {
    Job job;
    // Only the last sample, and so only rank 1, has a gradient that is large: 1/4 times the scale.
    const TensorDataset data(tensor_of(job.env, {0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0}, {4, 3}),
                             zeros(job.env, {4}, Type::i64));
    copy(tensor_of(job.env, {0, 0, 0, 60, 0, 0}, {2, 3}),
         into(job.model.parameters().at("fc.weight")));
    copy(tensor_of(job.env, {20, 0}, {2}), into(job.model.parameters().at("fc.bias")));
    const Doubles before = job.weights();
    Sgd sgd({.rate = 1e-3});
    Trainer trainer(job.world, job.model, sgd, {data, {.sampler = sequential_sampler()}},
                    quiet({.epochs = 5,
                           .precision = Type::f16,
                           .scaler = ScalerOptions{.initial = 0x1p19, .interval = 2}}));
    Doubles scales;
    int seen_overflows = 0;
    trainer.on(train_batch_end, "look", [&](Trainer& self) {
      seen_overflows += self.state().has_overflowed ? 1 : 0;
      scales.push_back(self.scaler().scale());
      EXPECT_EQ(job.weights() == before, self.state().steps <= 2);
    });
    const TrainState state = trainer.fit();
    EXPECT_EQ(scales, (Doubles{0x1p18, 0x1p17, 0x1p17, 0x1p18, 0x1p17}));
    EXPECT_EQ(state.skipped_updates, 3);
    EXPECT_EQ(seen_overflows, 3);
    EXPECT_EQ(state.updates, 2);
    job.env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

TEST(TrainingOnRanks, StopsAtTheSameStepWhoeverAsks) {
  const auto rank = [] {
    Job job;
    const auto steps_with = [&](int asker) {
      Trainer trainer(job.world, job.model, job.sgd, job.batches(1), quiet({.epochs = 9}));
      if (asker < 0 || asker == own_rank())
        trainer.on(train_batch_end, "stop", &Trainer::stop, once(3));
      return trainer.fit().steps;
    };
    EXPECT_EQ(steps_with(-1), 3);
    EXPECT_EQ(steps_with(1), 3);
    job.env.close();
  };
  EXPECT_STATUS(on_ranks(3, rank), 0);
}

TEST(TrainingOnRanks, AgreesOnASignalWithTheGradientsIfNoCallbackCouldAsk) {
  const TemporaryFolder folder;
  const auto rank = [] {
    Job job;
    int passes = 0;
    Watched model(job.model, [&](const Batch&, Pass&) {
      if (++passes == 3 && own_rank() == 1) raise(SIGUSR1);
    });
    Trainer trainer(job.world, model, job.sgd, job.batches(2),
                    quiet({.shards = 2, .checkpoints = {std::getenv("FOLDER")}}));
    EXPECT_ERROR(trainer.fit(), stopped, "after step 3");
    job.env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank, {{"FOLDER", folder.path()}}), 0);
}

TEST(TrainingOnRanks, NamesACallThatOneRankMakesAloneAndKeepsItsFile) {
  const TemporaryFolder folder;
  const auto rank = [] {
    std::signal(SIGTERM, SIG_IGN);  // Both fail, and the launcher would cut the slower one short.
    Job job;
    Trainer trainer(job.world, job.model, job.sgd, job.batches(4), quiet());
    trainer.on(train_batch_end, "save", [](Trainer& self) {
      if (own_rank() == 0) self.save_model(std::filesystem::path(std::getenv("FOLDER")) / "model");
    });
    trainer.fit();
  };
  const Outcome outcome = on_ranks(2, rank, {{"FOLDER", folder.path()}});
  EXPECT_STATUS(outcome, 1);
  EXPECT_TRUE(has_all(outcome.err, {"save_model must be called by all ranks", "ranks disagree"}));
  EXPECT_TRUE(std::filesystem::exists(folder / "model"));
}

TEST(TrainingOnRanks, LeavesNoDescriptorOpen) {
  const auto rank = [] {
    Job job;
    const auto open_after_a_trainer = [&] {
      Trainer(job.world, job.model, job.sgd, job.data, quiet()).fit();
      return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    };
    const auto first = open_after_a_trainer();
    for (int i = 0; i < 7; ++i) open_after_a_trainer();
    EXPECT_LT(open_after_a_trainer(), first + 4);  // A report to the launcher may be under way.
    job.env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

TEST(TrainingOnRanks, FailsOnAllEvenIfTheRankThatThrewLivesOn) {
  const auto rank = [] {
    Job job;
    const Communicator other = join(job.env);
    Trainer trainer(job.world, job.model, job.sgd, job.batches(4), quiet({.epochs = 9}));
    if (own_rank() == 1)
      trainer.on(
          after_backward, "mine", [](Trainer&) { throw std::runtime_error("no luck"); }, once(3));
    EXPECT_TRUE(throws([&] { trainer.fit(); },
                       own_rank() == 1 ? ErrorCode::failed : ErrorCode::peer_failed,
                       {"mine", "no luck"}));
    EXPECT_EQ(trainer.calls(exception), 1);
    other.barrier();
    job.env.abort();
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

TEST(TrainingOnRanks, StopsIfTheyDisagreeOnASetting) {
  const auto rank = [] {
    Job job({.seed = own_rank()});
    Trainer(job.world, job.model, job.sgd, job.data, quiet()).fit();
  };
  const Outcome outcome = on_ranks(2, rank);
  EXPECT_STATUS(outcome, 1);
  EXPECT_TRUE(has_all(outcome.err, {"disagree on seed", "rank 1 has 1"}));
}

TEST(TrainingOnRanks, StartsFromTheParametersOfRankZero) {
  const auto rank = [] {
    Job job;
    const Tensor weight = job.model.parameters().at("fc.weight");
    fill(weight, own_rank());
    Trainer(job.world, job.model, job.sgd, job.batches(5), quiet({.epochs = 2})).fit();
    const Tensor all = job.world.all_gather(weight);
    EXPECT_EQ(values_in(all[0]), values_in(all[1]));
    job.env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

TEST(TrainingOnRanks, StopsIfTheirOptimisersDiffer) {
  const auto rank = [] {
    Job job;
    Classifier model(Sequential(Linear(job.env, "fc", 3, 3)));
    Sgd sgd({.weight_decay = 0.1 * own_rank()});
    Trainer(job.world, model, sgd, job.data, quiet()).fit();
  };
  const Outcome outcome = on_ranks(2, rank);
  EXPECT_STATUS(outcome, 1);
  EXPECT_TRUE(has_all(outcome.err, {"ranks 0 and 1", "fc.bias"}));
}

}  // namespace
}  // namespace lockstep::test
