// Gives each C++ fragment of the manual the surroundings that its page implies, and checks what the
// page says of it. PAGE.ANCHOR.inc is the block under that heading; extract.py writes those files.
#include <cuda_runtime.h>
#include <gtest/gtest.h>
#include <mpi.h>

#include <csignal>

#include <lockstep/cuda.hpp>
#include <lockstep/lockstep.hpp>
#include <lockstep/plugin/operation.hpp>

#include "support/surroundings.hpp"

namespace {

namespace fs = std::filesystem;
using Floats = std::vector<float>;

class Examples : public testing::Test {
 protected:
  void SetUp() override { fs::current_path(folder_.path()); }
  void TearDown() override { fs::current_path(BUILD_FOLDER); }

 private:
  const lockstep::test::TemporaryFolder folder_;
};

TEST_F(Examples, OfTheEnv) {
  testing::internal::CaptureStdout();
#include "env.the-env.inc"
  const auto world = lockstep::join(env);
  const auto x = lockstep::tensor(env, Floats{2, 3});
  const auto y = lockstep::empty(env, {2});
#include "env.instructions.inc"
  EXPECT_EQ(y.to_vector(), (Floats{4, 9}));
#include "env.random-streams.inc"
  EXPECT_NE(x.to_vector(), (Floats{2, 3}));
  EXPECT_NE(of_step.next(), noise.next());
#include "env.events.inc"
  env.close();
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "done\n");
}

TEST_F(Examples, OfTensors) {
  const lockstep::Env env;
#include "tensors.tensors.inc"
  EXPECT_EQ(values, (Floats{7, 16, 16, 38.5}));
  EXPECT_EQ(place, 3);
}

TEST_F(Examples, OfJobs) {
  lockstep::Env env;
  const auto world = lockstep::join(env);
#include "jobs.the-shard-sum.inc"
  EXPECT_NEAR(sum(multiply(total, total)).item() / 1000, kShards, 2);

  int steps = 0;
  int saved_at = 0;
  const auto is_done = [&] { return steps == 10; };
  const auto advance = [&] { std::raise(++steps == 3 ? SIGUSR1 : 0); };
  const auto save = [&] { saved_at = steps; };
  const auto program = [&] {
#include "jobs.stopping-on-request.inc"
    return 0;
  };
  EXPECT_EQ(program(), 75);
  EXPECT_EQ(saved_at, 3);
}

// Only compiled: launchers_test.cpp runs such a program under mpirun.
[[maybe_unused]] void join_under_mpi(const lockstep::Env& env, int rank, int size, MPI_Comm comm) {
#include "hosts.under-other-launchers.inc"
  world.barrier();
}

__global__ void axpy(float* y, const float* x, std::size_t count) {
  if (threadIdx.x < count) y[threadIdx.x] += 2 * x[threadIdx.x];
}

__global__ void my_kernel(float* values) {
  if (threadIdx.x == 0) values[0] = 5;
}

TEST_F(Examples, OfOwnKernels) {
  const lockstep::Env env(
      {.backend = "simcuda", .device = 0, .plugin_path = BUILD_FOLDER "/tests/plugins"});
  const auto x = lockstep::ones(env, {2});
  const auto y = lockstep::ones(env, {2});
  static constexpr unsigned blocks = 1;
  cudaStream_t mine = nullptr;
  ASSERT_EQ(cudaStreamCreateWithPriority(&mine, cudaStreamNonBlocking, 0), cudaSuccess);
#include "gpus.your-own-kernels.inc"
  EXPECT_EQ(y.to_vector(), (Floats{3, 3}));
#include "gpus.your-own-kernels.2.inc"
  EXPECT_EQ(x.to_vector(), (Floats{5, 1}));
}

namespace acme {

namespace plugin = lockstep::plugin;

struct MyStream : plugin::Stream {};

#include "writing-plugins.an-operation-of-your-own.inc"
#include "writing-plugins.operations.inc"

void scale(MyStream& /*stream*/, lks_type /*type*/, lks_buffer /*y*/, lks_buffer /*x*/,
           std::int64_t /*count*/, double /*factor*/) {}
void axpy(MyStream& /*stream*/, lks_type /*type*/, lks_buffer /*y*/, lks_buffer /*x*/,
          std::int64_t /*count*/, double /*factor*/) {}

TEST_F(Examples, OfAPlugin) {
  EXPECT_STREQ(kTable.list[0]->name, "lks.scale");
  EXPECT_STREQ(kAxpy.name, "acme.axpy");

  const lockstep::Env env;
  const auto x = lockstep::ones(env, {1});
  const auto y = lockstep::ones(env, {1});
#include "writing-plugins.an-operation-of-your-own.2.inc"
  EXPECT_FALSE(axpy.supports(lockstep::Type::f32));
}

}  // namespace acme

// The pages on training leave the namespace out.
namespace training {

using namespace lockstep;  // NOLINT(google-build-using-namespace)

#include "data.datasets.inc"
#include "data.evaluation.2.inc"
#include "training.models.inc"
#include "training.optimisers.2.inc"

class TrainingExamples : public Examples {
 protected:
  const Env env;
  const Communicator world = join(env);
  const NoisyParity data;
  const Linear body{env, "body", 1, 8};
  const Linear head{env, "head", 8, 2};
  Classifier model{Sequential(body, Doubling(), head)};
  Averaging optimizer{0.5};
};

TEST_F(TrainingExamples, OfSeveralOptimisers) {
#include "training.optimisers.inc"
  trainer.fit();
  EXPECT_FALSE(slow.state_of("body.bias").is_null());
  EXPECT_TRUE(slow.state_of("head.bias").is_null());
  EXPECT_FALSE(fast.state_of("head.bias").is_null());
}

TEST_F(TrainingExamples, OfCheckpointsAndEvaluation) {
#include "checkpoints.checkpoints.inc"
  EXPECT_EQ(list_checkpoints("saved").back().step, 80);

  const Dataset& held_out = data;
#include "data.evaluation.inc"
  EXPECT_GT(result.metrics.at("accuracy"), 0.95);
  const Metrics metrics =
      evaluate(world, model, {.data = data, .metrics = {std::make_shared<WorstLoss>()}}).metrics;
  EXPECT_GT(metrics.at("worst_loss"), metrics.at("loss"));
}

TEST_F(TrainingExamples, OfCallbacks) {
  Trainer trainer(world, model, optimizer, DataLoader(data, {.batch = 5}),
                  {.progress = ProgressStyle::none});
#include "callbacks.callbacks.inc"
  testing::internal::CaptureStdout();
  trainer.fit();
  EXPECT_EQ(std::ranges::count(testing::internal::GetCapturedStdout(), '\n'), 2);

  const auto count = std::make_shared<CountSamples>();
  Trainer(world, model, optimizer, data, {.callbacks = {count}}).fit();
  EXPECT_EQ(count->save().as<int>(), 1000);
}

TEST_F(TrainingExamples, OfAStore) {
  int advances = 0;
  const auto advance = [&](const Tensor& x) {
    add(x, ones(env, {1}), into(x));
    ++advances;
  };
  for (int attempt = 0; attempt < 2; ++attempt) {
    Tensor field = zeros(env, {1});
#include "checkpoints.without-a-trainer.inc"
    EXPECT_EQ(field.item(), 1000);
  }
  EXPECT_EQ(advances, 1000);
}

}  // namespace training
}  // namespace
