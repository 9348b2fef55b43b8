#include <nlohmann/json.hpp>

#include "sdk/train/jobs.hpp"

namespace lockstep::test {
namespace {

class Records : public testing::Test {
 protected:
  // Six steps. From step 4 on, `fault` is at work.
  static void train(const Options& options, const std::string& fault = "",
                    const std::filesystem::path& saved = "", std::int64_t steps = 6) {
    Job job(options);
    if (fault == "weights") fill(job.model.parameters().at("fc.weight"), 1);
    const Trainer* running = nullptr;
    Watched model(job.model, [&](const Batch& /*batch*/, Pass& pass) {
      if (fault == "computation" && running->state().steps >= 4 && pass.shard == 1)
        pass.precision = Type::bf16;
    });
    Trainer trainer(job.world, model, job.sgd, job.batches(8),
                    quiet({.epochs = 9, .max_steps = steps, .checkpoints = {.folder = saved}}));
    running = &trainer;
    trainer.on(TrainEvent::train_batch_begin, "fault", [&](Trainer& self, const EventInfo& info) {
      if (self.state().steps < 4) return;
      if (fault == "data") fill(info.batch().shards[2].batch.inputs[0][0], 9);
      if (fault == "update") job.sgd.set_lr(0.25);
    });
    trainer.fit();
    job.env.close();
  }

  [[nodiscard]] Outcome diff(const char* first, const char* second,
                             const char* flag = "--json") const {
    return run({launch(1, {}).front(), "diff", flag, folder / first, folder / second});
  }

  const TemporaryFolder folder;
};

TEST_F(Records, AgreeAcrossRanksAndResumes) {
  EXPECT_STATUS(on_ranks(3, [] { train({}); }, {{"LOCKSTEP_RECORD", folder / "three"}}), 0);
  train({.record = folder / "one"});
  EXPECT_EQ(read_file(folder / "one"), read_file(folder / "three"));

  const Options options{.log_level = LogLevel::error, .record = folder / "resumed"};
  train(options, "", folder / "saved", 3);
  EXPECT_EQ(nlohmann::json::parse(diff("one", "resumed").out).at("what"), "missing");
  train(options, "data");  // As if that job had gone astray beyond its checkpoint,
  write_file(folder / "resumed", read_file(folder / "resumed") + R"({"loop":0,"st)");  // and died.
  train(options, "", folder / "saved");
  const Outcome outcome = diff("one", "resumed", "--");
  EXPECT_STATUS(outcome, 0);
  EXPECT_TRUE(has_all(outcome.out, {"agree in all 6 steps"}));
}

TEST_F(Records, ShowWhereAndWhyTwoJobsPart) {
  train({.record = folder / "right"});
  const std::map<std::string, std::string> expected{{"weights", R"([0, null, "fc.weight"])"},
                                                    {"data", "[4, 2, null]"},
                                                    {"computation", R"([4, 1, "fc.bias"])"},
                                                    {"update", R"([4, null, "fc.bias"])"}};
  for (const auto& [fault, place] : expected) {
    train({.record = folder / "wrong"}, fault);
    const Outcome outcome = diff("right", "wrong");
    EXPECT_STATUS(outcome, 1);
    const auto found = nlohmann::json::parse(outcome.out);
    EXPECT_EQ(found.at("same"), false);
    EXPECT_EQ(found.at("what"), fault);
    EXPECT_EQ(nlohmann::json({found["step"], found["shard"], found["tensor"]}),
              nlohmann::json::parse(place));
  }
}

TEST_F(Records, LeaveAnotherFileAloneAndNameIt) {
  write_file(folder / "notes", "mine\n");
  EXPECT_ERROR(train({.record = folder / "notes"}), bad_file, "notes", "no record");
  EXPECT_EQ(read_file(folder / "notes"), "mine\n");
  EXPECT_TRUE(has_all(diff("notes", "notes").err, {"notes: line 1 is not one of a record"}));
}

}  // namespace
}  // namespace lockstep::test
