#include "sdk/train/jobs.hpp"

namespace lockstep::test {
namespace {

// Gives a gradient that is slightly off, whenever `error` is not 0.
class Erring final : public Model {
 public:
  Erring(Model& model, std::function<double()> error) : model_(model), error_(std::move(error)) {}

  [[nodiscard]] Parameters parameters() const override { return model_.parameters(); }
  [[nodiscard]] Outputs forward(const Batch& batch, Pass& pass) const override {
    return model_.forward(batch, pass);
  }
  void backward(const Outputs& outputs, double factor, Gradients& gradients) const override {
    model_.backward(outputs, factor * (1 + 1e-5 * error_()), gradients);
  }

 private:
  Model& model_;
  std::function<double()> error_;
};

// From step 6 on, ERROR is at work in the first attempt.
Doubles train_audited(std::int64_t audit) {
  Job job({.audit = audit});
  const char* given = std::getenv("ERROR");
  const std::string kind =
      given != nullptr && std::getenv("LOCKSTEP_RESTART_COUNT") == std::string("0") ? given : "";
  const Trainer* running = nullptr;
  int calls = 0;
  Erring model(job.model, [&]() -> double {
    if (running->state().steps < 6) return 0;
    ++calls;
    if (kind == "lasting") return own_rank() == 1 ? 1 : 0;
    if (kind == "once") return own_rank() == 0 && calls == 2 ? 1 : 0;
    if (kind == "by rank") return own_rank();
    return kind == "unsteady" ? calls : 0;
  });
  Trainer trainer(job.world, model, job.sgd, job.batches(8), quiet({.epochs = 5}));
  running = &trainer;
  trainer.fit();
  if (const char* path = std::getenv("MODEL")) trainer.save_model(path);
  const Doubles weights = job.weights();
  job.env.close();
  return weights;
}

class Audit : public testing::Test {
 protected:
  // Step 6 is the audit of rank 0's first shard, or of its second if there are two ranks.
  Outcome start(int ranks, const std::string& error,
                const Command& options = {"--restart", "never"}) {
    std::filesystem::remove(folder_ / "model");
    return on_ranks(
        ranks, [] { train_audited(1); }, {{"ERROR", error}, {"MODEL", folder_ / "model"}}, options);
  }

  void expect_right_model(const Outcome& outcome) {
    ASSERT_EQ(outcome.status, 0) << outcome;
    const Env env;
    EXPECT_EQ(values_in(load_safetensors(env, folder_ / "model")), train_audited(0));
  }

 private:
  const TemporaryFolder folder_;
};

TEST_F(Audit, ChangesNoBit) {
  for (const int ranks : {1, 2, 3}) expect_right_model(start(ranks, ""));
}

TEST_F(Audit, ChangesNoBitOfAModelWhoseShardsGoTogether) {
  const auto weights = [](std::int64_t audit) {
    Job job({.audit = audit});
    Trainer(job.world, job.model, job.sgd, job.batches(5), quiet({.epochs = 3})).fit();
    return job.weights();
  };
  EXPECT_EQ(weights(2), weights(0));
}

TEST_F(Audit, GoesRoundAllRanksAndShards) {
  const auto body = [] {
    Job job({.audit = 2});
    const Range held = job.world.shards_held(4);
    const Tensor copies = zeros(job.env, {4});
    Watched model(job.model, [&](const Batch& /*batch*/, Pass& pass) {
      if (pass.shard < held.begin || pass.shard >= held.end)
        add(copies[pass.shard], ones(job.env, {}), into(copies[pass.shard]));
    });
    Trainer(job.world, model, job.sgd, job.batches(8), quiet({.epochs = 9, .max_steps = 8})).fit();
    job.world.all_reduce(copies);
    EXPECT_EQ(values_in(copies), Doubles(4, 1));
  };
  EXPECT_STATUS(on_ranks(2, body), 0);
}

TEST_F(Audit, NamesAFaultyRankBeforeItsGradientCounts) {
  const Outcome healed = start(3, "lasting", {"--heal"});
  expect_right_model(healed);
  EXPECT_TRUE(has_all(healed.err, {"rank 1 (process", "has faulty hardware", "step 6",
                                   "on rank 1 than on two others", "healing 1"}));
  EXPECT_EQ(healed.err.find("joins"), std::string::npos) << healed;
  const Outcome restarted = start(2, "once", {});
  expect_right_model(restarted);
  EXPECT_TRUE(
      has_all(restarted.err, {"does not repeat on rank 0", "found a hardware fault", "restart 1"}));
  EXPECT_TRUE(has_all(start(2, "lasting").err, {"no third rank", "found a hardware fault"}));
}

TEST_F(Audit, TellsAModelsFaultFromTheHardwares) {
  for (const auto& [ranks, error, cause] : {std::tuple{1, "unsteady", "even on one rank"},
                                            {3, "unsteady", "even on one rank"},
                                            {3, "by rank", "depend on the rank"}}) {
    const Outcome outcome = start(ranks, error, {"--heal"});
    EXPECT_STATUS(outcome, 1);
    EXPECT_TRUE(has_all(outcome.err, {cause, "found no hardware fault"}));
  }
}

}  // namespace
}  // namespace lockstep::test
