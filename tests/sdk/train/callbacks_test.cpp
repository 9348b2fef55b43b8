#include <nlohmann/json.hpp>

#include "sdk/train/jobs.hpp"

namespace lockstep::test {
namespace {

using enum TrainEvent;
using Words = std::vector<std::string>;

class Listing final : public Callback {
 public:
  explicit Listing(std::vector<Hook> hooks) : hooks_(std::move(hooks)) {}

  [[nodiscard]] std::string name() const override { return "listing"; }
  [[nodiscard]] std::vector<Hook> hooks() override { return hooks_; }

 private:
  std::vector<Hook> hooks_;
};

TEST(Events, ComeInTheReferenceOrderOnEveryRank) {
  const auto rank = [] {
    const auto cases =
        nlohmann::json::parse(read_file(SOURCE_FOLDER "/tests/data/fastnlp_event_order.json"))
            .at("cases");
    const std::vector<TrainOptions> setups{
        {.epochs = 2, .accumulate = 2}, {.evaluate_every = 2}, {}};
    ASSERT_EQ(cases.size(), setups.size());
    Job job;
    const TensorDataset data = signs(job.env, 6);
    for (std::size_t i = 0; i < setups.size(); ++i) {
      Words seen;
      std::vector<Hook> hooks;
      for (const TrainEvent event : all_train_events())
        hooks.push_back({event, [&](Trainer&, const EventInfo& info) {
                           seen.emplace_back(to_string(info.event()));
                         }});
      int passes = 0;
      Watched model(job.model, [&](const Batch&, Pass& pass) {
        if (i == 2 && pass.mode == Mode::train && ++passes == 2)
          throw std::runtime_error("no luck");
      });
      TrainOptions options = quiet(setups[i]);
      options.shards = 2;
      options.validation = {{{data, {.batch = 2}}}};
      options.callbacks = {std::make_shared<Listing>(hooks)};
      // So that neither rank's failure can reach the other ahead of its own.
      options.functions = {
          {train_batch_end, "meet", [](Trainer& self) { self.world().barrier(); }}};
      Trainer trainer(job.world, model, job.sgd, {data, {.batch = 2}}, options);
      if (i == 2) EXPECT_THROW(trainer.fit(), std::runtime_error);
      if (i != 2) trainer.fit();
      EXPECT_EQ(seen, cases[i].at("events").get<Words>()) << cases[i].at("setup");
    }
    job.env.abort();
  };
  EXPECT_EQ(all_train_events().size(), 24);
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

class Callbacks : public testing::Test, protected Job {
 protected:
  TrainFunction note(const std::string& word) {
    return [this, word](Trainer& trainer) { seen += word + std::to_string(trainer.state().steps); };
  }

  // One step and one evaluation an epoch, whose "score" is each of these in turn.
  TrainOptions scoring(const Doubles& scores,
                       std::vector<std::shared_ptr<Callback>> callbacks) const {
    return quiet({.epochs = std::ssize(scores),
                  .validation = {{.data = data, .metrics = {std::make_shared<Scripted>(scores)}}},
                  .sanity_batches = 0,
                  .callbacks = std::move(callbacks)});
  }

  std::string seen;
};

TEST_F(Callbacks, RunAsFunctionsThenClassesThenLaterFunctions) {
  Trainer trainer(
      world, model, sgd, data,
      quiet({.functions = {{train_end, "first", note("a")}},
             .callbacks = {std::make_shared<Listing>(std::vector<Hook>{{train_end, note("b")}}),
                           std::make_shared<Listing>(std::vector<Hook>{{train_end, note("c")}})}}));
  trainer.on(train_end, "last", note("d"));
  trainer.fit();
  EXPECT_EQ(seen, "a1b1c1d1");
}

TEST_F(Callbacks, AreFilteredAndTheSanityCheckDoesNotCount) {
  int passes = 0;
  Watched watched(model, [&](const Batch&, Pass&) { ++passes; });
  Trainer trainer(world, watched, sgd, batches(4),
                  quiet({.shards = 1, .validation = {{batches(1)}}, .evaluate_every = 3}));
  trainer.on(sanity_check_end, "sane", [&](Trainer& self) {
    EXPECT_EQ(passes, 2);
    EXPECT_TRUE(self.state().metrics.empty());
  });
  trainer.on(train_batch_end, "every", note(" e"), every(3));
  trainer.on(evaluate_end, "once", note(" o"), once(2));
  trainer.on(train_batch_end, "predicate", note(" p"), [](const Trainer& self, std::uint64_t call) {
    return call > 4 && self.state().samples < kSamples;
  });
  trainer.fit();
  EXPECT_EQ(seen, " e3 p5 e6 o6");
  EXPECT_EQ(trainer.calls(sanity_check_end), 1);
  EXPECT_EQ(trainer.calls(before_backward), 6);
}

TEST_F(Callbacks, GetWhatComesWithTheirEventAndChangeNoBit) {
  Job unwatched;
  Trainer(unwatched.world, unwatched.model, unwatched.sgd, unwatched.batches(20), quiet()).fit();

  Trainer trainer(world, model, sgd, batches(20), quiet({.validation = {{data}}}));
  trainer.on(train_batch_begin, "batch", [&](Trainer&, const EventInfo& info) {
    const GlobalBatch& batch = info.batch();
    seen += std::to_string(batch.indices.size()) + " in " + std::to_string(batch.shards.size());
    EXPECT_EQ(batch.shards.back().samples.indices.back(), batch.indices.back());
    EXPECT_EQ(batch.shards[0].batch.inputs.shape()[0], batch.shards[0].samples.indices.size());
    EXPECT_ERROR(info.outputs(), invalid_argument, "train_batch_begin comes with no outputs");
  });
  trainer.on(before_backward, "outputs", [&](Trainer&, const EventInfo& info) {
    seen += " " + describe(info.outputs().back().losses) + ", ";
  });
  for (const TrainEvent event :
       {before_optimizers_step, after_optimizers_step, before_zero_grad, after_zero_grad})
    trainer.on(event, "optimisers",
               [&](Trainer&, const EventInfo& info) { EXPECT_EQ(info.optimizers()[0], &sgd); });
  trainer.on(evaluate_end, "results", [&](Trainer&, const EventInfo& info) {
    seen += std::to_string(info.evaluation().samples);
  });
  trainer.fit();
  EXPECT_EQ(seen, "20 in 4 f32[5], 3 in 1 f32[3], 23");
  EXPECT_EQ(weights(), unwatched.weights());
}

TEST_F(Callbacks, ThatThrowAreNamedAndTheLastEventsStillFire) {
  Trainer trainer(world, model, sgd, data, quiet());
  trainer.on(after_backward, "mine", [](Trainer&) { throw std::runtime_error("no luck"); });
  trainer.on(exception, "worse", [](Trainer&) { throw std::runtime_error("again"); });
  trainer.on(exception, "look",
             [&](Trainer&, const EventInfo& info) { seen = as_error(info.error()).what(); });
  trainer.on(train_end, "end", note(" end"));
  EXPECT_ERROR(trainer.fit(), failed, "mine", "after_backward", "no luck");
  EXPECT_TRUE(seen.ends_with("no luck end0")) << seen;
  EXPECT_EQ(trainer.state().outcome, TrainOutcome::failed);
}

TEST_F(Callbacks, StopEarlyActOnABetterMetricAndLoadTheBest) {
  const Monitor monitor{"score", Better::higher, 0.1};
  Doubles best;
  const auto keep = [&](Trainer& self, const EventInfo& info) {
    note(" ")(self, info);
    best = weights();
  };
  const TrainState state =
      Trainer(world, model, sgd, data,
              scoring({NAN, 1, 0, 2, 2.05, 1, 9, 9},
                      {early_stopping(monitor, 2), on_better_metric(monitor, keep),
                       load_best_model(monitor)}))
          .fit();
  EXPECT_EQ(state.epochs, 6);
  EXPECT_EQ(seen, " 2 4");
  EXPECT_EQ(weights(), best);
}

TEST_F(Callbacks, AMonitorOfAMissingMetricListsThoseThatExist) {
  EXPECT_ERROR(Trainer(world, model, sgd, data,
                       scoring({1}, {extra_evaluation({data, "held", Mode::test}),
                                     early_stopping({"acc"}, 1)}))
                   .fit(),
               invalid_setting, "early_stopping", "\"acc\"",
               "held/accuracy, held/loss, loss, score, train_loss");
}

TEST_F(Callbacks, SchedulesWarmUpAndDecay) {
  const auto rates = [&](const Decay& decay) {
    Sgd own({.rate = 8});
    Doubles all;
    Trainer trainer(world, model, own, batches(8),
                    quiet({.epochs = 2, .callbacks = {rate_schedule(2, decay)}}));
    trainer.on(before_optimizers_step, "look",
               [&](Trainer&) { all.push_back(std::round(100 * own.rate()) / 100); });
    trainer.fit();
    return all;
  };
  EXPECT_EQ(rates({}), (Doubles{4, 8, 8, 8, 8, 8}));
  EXPECT_EQ(rates(linear_decay(0.5)), (Doubles{4, 8, 8, 7, 6, 5}));
  EXPECT_EQ(rates(cosine_decay()), (Doubles{4, 8, 8, 6.83, 4, 1.17}));
}

TEST_F(Callbacks, ClipByValueAndByJointNorm) {
  const auto clipped = [&](const std::shared_ptr<Callback>& clip) {
    const auto set = [](Trainer& self) {
      fill(self.gradients().at("fc.weight"), 0);
      fill(self.gradients().at("fc.weight")[0][0], 4);
      fill(self.gradients().at("fc.bias"), 0);
      fill(self.gradients().at("fc.bias")[1], -3);
    };
    Doubles all;
    Trainer trainer(
        world, model, sgd, data,
        quiet({.functions = {{before_optimizers_step, "set", set}}, .callbacks = {clip}}));
    trainer.on(after_optimizers_step, "look",
               [&](Trainer& self) { all = values_in(self.gradients()); });
    trainer.fit();
    return Doubles{all.at(1), all.at(2)};
  };
  EXPECT_EQ(clipped(clip_by_value(3.5)), (Doubles{-3, 3.5}));
  EXPECT_EQ(clipped(clip_by_norm(2.5)), (Doubles{-1.5, 2}));
  EXPECT_EQ(clipped(clip_by_norm(6)), (Doubles{-3, 4}));
}

TEST_F(Callbacks, TheTimerCountsEachPhaseWithinTheWhole) {
  const auto timer = std::make_shared<Timer>();
  Trainer(world, model, sgd, data, scoring({1, 2}, {timer})).fit();
  const Metrics seconds = timer->seconds();
  for (const auto& [phase, own] : seconds) EXPECT_GT(own, 0) << phase;
  EXPECT_GE(seconds.at("train"),
            seconds.at("fetch_data") + seconds.at("train_batch") + seconds.at("evaluate"));
}

TEST(Progress, IsAddedOnRankZeroUnlessTheUserBringsTheirOwn) {
  const auto rank = [] {
    Job job;
    Trainer(job.world, job.model, job.sgd, job.data).fit();
    Trainer(job.world, job.model, job.sgd, job.data, {.callbacks = {progress(ProgressStyle::json)}})
        .fit();
    job.env.close();
  };
  const Outcome outcome = on_ranks(2, rank);
  EXPECT_STATUS(outcome, 0);
  EXPECT_TRUE(has_all(outcome.out, {"epoch 1/1 ", R"({"event":"end")"}));
  EXPECT_EQ(outcome.out.find("epoch 1/1"), outcome.out.rfind("epoch 1/1"));
}

}  // namespace
}  // namespace lockstep::test
