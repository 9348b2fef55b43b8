// What becomes of a job's checkpoints when its weights or its disk go wrong.
#include <sys/resource.h>

#include <cmath>

#include "sdk/train/jobs.hpp"

namespace lockstep::test {
namespace {

TEST(WeightsThatAreNotFinite, EndTheJobWithTheFirstStepAndShardAndAreNotSaved) {
  const TemporaryFolder folder;
  const auto rank = [] {
    const std::filesystem::path path = std::getenv("FOLDER");
    for (const Type precision : {Type::f32, Type::bf16}) {  // With and without all shards at once.
      Job job;
      const std::filesystem::path saved = path / to_string(precision);
      Trainer trainer(
          job.world, job.model, job.sgd, job.batches(8),
          quiet(
              {.epochs = 9,
               .precision = precision,
               .checkpoints = {
                   .folder = saved, .every_steps = 4, .every_epochs = 0, .on_exception = false}}));
      trainer.on(TrainEvent::train_batch_begin, "spoil", [](Trainer& self, const EventInfo& info) {
        for (Shard& shard : info.batch().shards) {
          if (self.state().steps == 9 && shard.number == 3) fill(shard.batch.inputs, NAN);
        }
      });
      EXPECT_ERROR(trainer.fit(), failed, "after 12 steps", "step 9, shard 3");
      if (job.world.rank() == 0) {
        EXPECT_EQ(list_checkpoints(saved).back().step, 8);
      }
    }
  };
  EXPECT_STATUS(on_ranks(2, rank, {{"FOLDER", folder.path()}}), 0);
}

TEST(WeightsThatAreNotFinite, AreNotSavedOnAnExceptionEither) {
  const TemporaryFolder folder;
  Job job({.log_level = LogLevel::error});
  Trainer trainer(
      job.world, job.model, job.sgd, job.batches(8),
      quiet({.checkpoints = {.folder = folder.path(), .every_steps = 1, .on_exception = true}}));
  trainer.on(TrainEvent::before_optimizers_step, "spoil", [](Trainer& self) {
    if (self.state().steps == 1) fill(self.gradients().at("fc.bias"), INFINITY);
  });
  EXPECT_ERROR(trainer.fit(), failed, "fc.bias", "Every loss was finite");
  EXPECT_EQ(list_checkpoints(folder.path()).back().step, 1);
}

TEST(AWriteThatFails, EndsTheJobBeforeTheNextSave) {
  const auto program = [] {
    const TemporaryFolder folder;
    Job job;
    Trainer trainer(
        job.world, job.model, job.sgd, job.batches(8),
        quiet({.epochs = 10'000'000, .checkpoints = {.folder = folder.path(), .every_epochs = 0}}));
    trainer.on(TrainEvent::train_begin, "limit", [](Trainer& self) {
      const rlimit limit{500, RLIM_INFINITY};
      ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
      self.request_checkpoint();
    });
    EXPECT_ERROR(trainer.fit(), bad_file, "too large");
    const rlimit none{RLIM_INFINITY, RLIM_INFINITY};
    setrlimit(RLIMIT_FSIZE, &none);
    EXPECT_EQ(trainer.calls(TrainEvent::save_checkpoint), 1);
  };
  EXPECT_STATUS(in_new_process(program), 0);
}

}  // namespace
}  // namespace lockstep::test
