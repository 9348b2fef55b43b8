#include <cuda_runtime_api.h>
#include <unistd.h>

#include <thread>

#include <lockstep/detail/native.hpp>
#include <lockstep/detail/step_engine.hpp>

#include "plugins/gpu/simulated.hpp"
#include "support/surroundings.hpp"

namespace lockstep::test {
namespace {

using GpuDevice = OnSimulatedGpus;
INSTANTIATE_TEST_SUITE_P(On, GpuDevice, simulated_backends(), backend_name);

void compute(const Runtime& env) {
  const Tensor x = tensor(env, std::vector<float>{1, 2, 3, 4}, {2, 2});
  EXPECT_EQ(sum(matmul(x, x)).item(), 54);
}

void expect_only_context_on(int device) { EXPECT_EQ(sim::get("contexts"), 1 << device); }

TEST_P(GpuDevice, ARankOpensTheDeviceOfItsLocalRankAndNoOther) {
  const auto rank = [] {
    Env env;
    const Communicator world = join(env);
    std::thread([&] { compute(env); }).join();
    world.all_reduce(ones(env, {9}));
    env.close();
    expect_only_context_on(own_rank());
  };
  const Outcome outcome = on_ranks(3, rank, with());
  EXPECT_STATUS(outcome, 0);
  EXPECT_EQ(outcome.err, "");
}

TEST_P(GpuDevice, TheSettingCountsWithinTheVisibleDevices) {
  const auto program = [] {
    compute(Env());
    expect_only_context_on(5);
    EXPECT_ERROR(Env({.device = 2}), invalid_setting, "from 0 to 1");
  };
  const Variables variables{{"LOCKSTEP_DEVICE", "1"},
                            {"CUDA_VISIBLE_DEVICES", "3,GPU-51000005"},
                            {"ROCR_VISIBLE_DEVICES", "GPU-51000005,6,7"},
                            {"HIP_VISIBLE_DEVICES", "2,0"}};
  EXPECT_STATUS(in_new_process(program, with("", variables)), 0);
}

TEST_P(GpuDevice, TheCallersCurrentDeviceIsRestored) {
  const auto program = [] {
    const Env env({.device = 1});
    cudaSetDevice(4);
    compute(env);
    int current = -1;
    cudaGetDevice(&current);
    EXPECT_EQ(current, 4);
  };
  EXPECT_STATUS(in_new_process(program, with()), 0);
}

TEST_P(GpuDevice, ThatIsHiddenIsNamedWithTheVariable) {
  const auto program = [] {
    EXPECT_ERROR(Env(), no_device, "GPU is visible", "_VISIBLE_DEVICES is \"\"");
  };
  EXPECT_STATUS(
      in_new_process(program,
                     with("", {{is_cuda() ? "CUDA_VISIBLE_DEVICES" : "HIP_VISIBLE_DEVICES", ""}})),
      0);
}

TEST_P(GpuDevice, WithNoCodeForItIsAnErrorAndNoAbort) {
  const auto program = [] {
    EXPECT_ERROR(Env(), no_device, "no code for this GPU", "_ARCHITECTURES");
  };
  EXPECT_STATUS(in_new_process(program, with("load_error=209")), 0);
}

TEST_P(GpuDevice, ThatIsFullGivesAnErrorToCarryOnFrom) {
  const auto program = [] {
    const Env env;
    std::vector<Tensor> tensors;
    const auto fill_up = [&] {
      while (tensors.size() < 100) tensors.push_back(empty(env, {4 << 20}));
    };
    EXPECT_ERROR(fill_up(), out_of_memory, "16777216 bytes", "the device has no room");
    tensors.clear();
    EXPECT_NO_THROW(empty(env, {12 << 20}).wait());
    compute(env);
  };
  EXPECT_STATUS(in_new_process(program, with("memory=100000000")), 0);
}

TEST_P(GpuDevice, AfterAStickyErrorIsLostAndTheProcessEnds) {
  const auto program = [] {
    const Env env;
    compute(env);
    sim::set("sticky_error", 700);
    EXPECT_ERROR(sum(ones(env, {5})).item(), device_lost, "error 700", "until a new process");
    EXPECT_ERROR(ones(env, {5}).wait(), device_lost, "error 700");
  };
  EXPECT_STATUS(in_new_process(program, with()), 0);
}

TEST_P(GpuDevice, ThatOutlivesTheRuntimeIsNoFailure) {
  const auto program = [] {
    static std::optional<Env> env;
    static Tensor kept;
    kept = ones(env.emplace(), {5});
    join(*env).all_reduce(kept);
    kept.wait();
  };
  const Outcome outcome = on_ranks(2, program, with());
  EXPECT_STATUS(outcome, 0);
  EXPECT_EQ(outcome.err, "");
}

TEST_P(GpuDevice, TrainingStepsDoNotWaitForIt) {
  const auto rank = [] {
    Env env;
    const TensorDataset data(ones(env, {64, 3}), zeros(env, {64}, Type::i64));
    Classifier model(Sequential(Linear(env, "a", 3, 4), ReLU(), Linear(env, "b", 4, 2)));
    Sgd sgd({});
    Trainer trainer(join(env), model, sgd, {data, {.batch = 8}},
                    {.shards = 2, .progress = ProgressStyle::none});
    trainer.on(
        TrainEvent::fetch_data_begin, "hold", [](const Trainer&) { sim::set("held", 1); }, once(1));
    trainer.on(
        TrainEvent::train_batch_end, "release", [](const Trainer&) { sim::set("held", 0); },
        once(8));
    const std::int64_t before = sim::get("synchronizations");
    EXPECT_EQ(trainer.fit().steps, 8);
    EXPECT_EQ(sim::get("synchronizations"), before);
    env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank, with()), 0);
}

// As PyTorch does it. The simulator ends the process if two streams use a bucket in no order.
TEST_P(GpuDevice, WeightedStepsOnAnotherLibrarysStreamDoNotWaitForIt) {
  const auto rank = [] {
    using detail::StepEngine;
    Env env;
    const auto control = std::make_shared<detail::ControlChannel>(
        join(env), detail::ControlChannel::Order::with_collectives);
    const std::string_view api = is_cuda() ? "cuda" : "hip";
    cudaStream_t stream = nullptr;
    ASSERT_EQ(cudaSetDevice(env.settings().device), cudaSuccess);
    ASSERT_EQ(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0), cudaSuccess);
    const auto copy_on_stream = [&](const Tensor& from, const Tensor& to) {
      const std::array buffers{from.buffer(), to.buffer()};
      detail::hand_to_stream(buffers, api, stream);
      EXPECT_EQ(cudaMemcpyAsync(detail::native_address(to.buffer(), api),
                                detail::native_address(from.buffer(), api), to.buffer().size(),
                                cudaMemcpyDeviceToDevice, stream),
                cudaSuccess);
      detail::take_from_stream(buffers, api, stream);
    };
    StepEngine engine(control, {{"a", {64}, Type::f32}, {"b", {64}, Type::f32}}, {6, false, 256});
    const Tensor term = scale(ones(env, {64}), 4);
    const Tensor totals = tensor(env, std::vector<float>{0, 8});
    const Tensor results = empty(env, {3, 64});
    const Range held = control->world().shards_held(6);
    const auto step = [&](int number) {
      engine.begin();
      for (std::int64_t shard = held.begin; shard < held.end; ++shard) {
        const int partial = engine.open(static_cast<int>(shard)).partial;
        copy_on_stream(term, engine.gradient(partial, 0));
        if (shard + 1 == held.end) engine.send(1);
        copy_on_stream(term, engine.gradient(partial, 1));
        copy_on_stream(totals, engine.totals(partial));
      }
      if (own_rank() == 1) engine.note_weight();
      EXPECT_EQ(engine.finish({.stop = own_rank() == 1 && number == 2}).stop, number == 2);
      EXPECT_TRUE(engine.is_weighted());
      engine.normalize(number + 1, engine.totals(engine.result())[1]);
      copy_on_stream(engine.gradient(engine.result(), number % 2), results[number]);
    };
    sim::set("held", 1);
    const std::int64_t before = sim::get("synchronizations");
    for (int number = 0; number < 3; ++number) step(number);
    EXPECT_EQ(sim::get("synchronizations"), before);
    sim::set("held", 0);
    EXPECT_TRUE(
        is_exactly(results, [](std::int64_t i) { return static_cast<double>((i >> 6) + 1) / 2; }));
    env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank, with()), 0);
}

TEST_P(GpuDevice, AStepMakesAsManyCollectivesForManyParametersAsForFew) {
  const auto rank = [] {
    Env env;
    const Communicator world = join(env);
    const TensorDataset data(ones(env, {16, 2}), zeros(env, {16}, Type::i64));
    const auto collectives_in_a_step = [&](int layers) {
      Sequential network;
      for (int i = 0; i < layers; ++i) network.add(Linear(env, std::to_string(i), 2, 2));
      Classifier model(network);
      Sgd sgd({});
      Trainer trainer(world, model, sgd, {data, {.batch = 8}}, {.progress = ProgressStyle::none});
      Indices counts;
      trainer.on(TrainEvent::train_batch_end, "count", [&](const Trainer&) {
        env.wait();
        counts.push_back(sim::get("collectives"));
      });
      trainer.fit();
      return counts.at(1) - counts.at(0);
    };
    const std::int64_t few = collectives_in_a_step(1);
    EXPECT_GT(few, 0);
    EXPECT_EQ(collectives_in_a_step(12), few);
    env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank, with()), 0);
}

TEST_P(GpuDevice, ComputesAndCopiesWhileACollectiveIsRunning) {
  const auto rank = [] {
    Env env;
    const Communicator world = joined(env);
    const Tensor x = ones(env, {5});
    sim::set("nccl_hangs", 1);
    world.all_reduce(x);
    ASSERT_TRUE(eventually([] { return sim::get("collectives") == 1; }));
    compute(env);
    sim::set("nccl_hangs", 0);
    EXPECT_EQ(sum(x).item(), 10);
    env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank, with()), 0);
}

TEST_P(GpuDevice, DeletersOfForeignMemoryShareOneThread) {
  const auto program = [] {
    const Env env;
    cudaSetDevice(env.settings().device);
    std::vector<pid_t> threads;
    for (int i = 0; i < 20; ++i) {
      void* memory = nullptr;
      cudaMalloc(&memory, 4);
      sim::set("held", 1);
      fill(Tensor(env.wrap(memory, 4, [&] { threads.push_back(gettid()); }), {1}), 0);
      sim::set("held", 0);
      env.wait();
    }
    EXPECT_EQ(std::ranges::count(threads, threads.at(0)), 20);
    EXPECT_NE(threads.at(0), gettid());
  };
  EXPECT_STATUS(in_new_process(program, with()), 0);
}

// These two break Lockstep's ordering from below, and so show that the other tests would notice.
TEST_P(GpuDevice, AMissingWaitBetweenStreamsIsCaught) {
  const auto program = [] {
    const Env env;
    sim::set("drop_waits", 1);
    sim::set("held", 1);
    relu(tensor(env, std::vector<float>{1}));
    sim::set("held", 0);
  };
  const Outcome outcome = in_new_process(program, with());
  EXPECT_STATUS(outcome, sim::kBreachStatus);
  EXPECT_TRUE(has_all(outcome.err, {"without waiting for the stream that writes"}));
}

TEST_P(GpuDevice, ABufferThatIsReusedTooEarlyIsCaught) {
  const auto program = [] {
    const Env env;
    sim::set("early_events", 1);
    ones(env, {1}).wait();
    tensor(env, std::vector<float>{1}).wait();
  };
  const Outcome outcome = in_new_process(program, with());
  EXPECT_STATUS(outcome, sim::kBreachStatus);
  EXPECT_TRUE(has_all(outcome.err, {"without waiting"}));
}

class Cuda : public testing::Test {
 protected:
  static Options options(std::map<std::string, std::string> plugin_options = {}) {
    return {.backend = "simcuda",
            .device = 3,
            .plugin_path = BUILD_FOLDER "/tests/plugins",
            .plugin_options = std::move(plugin_options)};
  }
};

TEST_F(Cuda, EachReasonForNotStartingIsToldApart) {
  const auto program = [] {
    const auto fails_with = [](const char* fault, int code, const char* advice) {
      sim::set(fault, code);
      EXPECT_ERROR(Env(options()), no_device, "error " + std::to_string(code), advice);
      sim::set(fault, 0);
    };
    fails_with("start_error", 34, "stub");
    fails_with("start_error", 35, "driver is missing, or too old");
    fails_with("start_error", 100, "No NVIDIA GPU");
    fails_with("load_error", 209, "no code");
    fails_with("load_error", 222, "older than the plugin's PTX");
  };
  EXPECT_STATUS(in_new_process(program), 0);
}

TEST_F(Cuda, Tf32IsOffUnlessAskedFor) {
  const auto program = [] {
    const auto product = [](const Env& env) {
      return matmul(tensor_of(env, {1 + 0x1p-20}, {1, 1}), ones(env, {1, 1})).item();
    };
    EXPECT_EQ(product(Env(options())), 1 + 0x1p-20);
    EXPECT_EQ(product(Env(options({{"simcuda.tf32", "on"}}))), 1);
    EXPECT_EQ(product(Env(options({{"simcuda.cublas", "on"}}))), 1 + 0x1p-20);
  };
  EXPECT_STATUS(in_new_process(program), 0);
}

TEST_F(Cuda, HealthGivesErrorsLossOrUnknown) {
  const auto program = [] {
    const Env env(options());
    sim::set("ecc_errors", 2);
    EXPECT_EQ(health(env).lost, false);
    EXPECT_EQ(health(env).uncorrected_errors, 2);
    sim::set("ecc_errors", -1);
    EXPECT_EQ(health(env).lost, false);
    EXPECT_EQ(health(env).uncorrected_errors, std::nullopt);
    EXPECT_TRUE(has_all(health(env).detail, {"Not Supported"}));
    sim::set("off_the_bus", 1);
    sim::set("sticky_error", 719);
    EXPECT_ERROR(ones(env, {1}).wait(), device_lost, "719");
    EXPECT_EQ(health(env).lost, true);
    EXPECT_EQ(health(Env({.backend = "cpu"})).lost, std::nullopt);
  };
  EXPECT_STATUS(in_new_process(program), 0);
}

}  // namespace
}  // namespace lockstep::test
