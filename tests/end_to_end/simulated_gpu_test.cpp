#include <sstream>

#include "end_to_end/fashion.hpp"

namespace lockstep::test {
namespace {

class SimulatedJob : public testing::TestWithParam<std::string> {
 protected:
  static Variables on_device(const std::string& simulate) {
    return {{"LOCKSTEP_BACKEND", GetParam()},
            {"LOCKSTEP_PLUGIN_PATH", BUILD_FOLDER "/tests/plugins"},
            {"SIMULATE", simulate}};
  }

  static Command steps(int count) {
    return {"--epochs",     "1",   "--train-limit", std::to_string(128 * count),
            "--test-limit", "100", "--dropout",     "0.2"};
  }
};
INSTANTIATE_TEST_SUITE_P(On, SimulatedJob, testing::Values("simcuda", "simhip"),
                         [](const auto& test) { return test.param; });

TEST_P(SimulatedJob, GivesTheSameBitsOnAnyRanksAndTransport) {
  const std::string expected = trained(1, steps(5), on_device("seed=1"));
  ASSERT_GT(expected.size(), 4 * 784 * 256);
  EXPECT_TRUE(trained(2, steps(5), on_device("seed=2")) == expected);
  EXPECT_TRUE(trained(3, steps(5), on_device("seed=3")) == expected);
  EXPECT_TRUE(trained(2, steps(5), on_device("seed=4 devices=1")) == expected);
}

TEST_P(SimulatedJob, FollowsTheLossesOfTheCpu) {
  const auto losses = [](Variables variables) {
    variables["LOCKSTEP_LOG_LEVEL"] = "debug";
    Command flags = steps(20);
    flags.insert(flags.end(), {"--progress", "json"});
    const Outcome outcome = run(fashion(2, flags), variables);
    EXPECT_STATUS(outcome, 0);
    std::vector<double> values;
    std::istringstream lines(outcome.out);
    for (std::string line; std::getline(lines, line);) {
      const auto event = nlohmann::json::parse(line);
      if (event.at("event") == "step") values.push_back(event.at("loss"));
    }
    return values;
  };
  const auto on_cpu = losses({});
  const auto on_gpu = losses(on_device(""));
  ASSERT_EQ(on_cpu.size(), 20);
  ASSERT_EQ(on_gpu.size(), 20);
  for (std::size_t step = 0; step < 20; ++step)
    EXPECT_NEAR(on_gpu[step], on_cpu[step], 1e-3) << step;
  EXPECT_LT(on_gpu.back(), on_gpu.front() - 0.2);
}

TEST_P(SimulatedJob, RunsTheExampleOfAUsersKernel) {
  const auto estimate = [](int ranks) {
    return run(launch(ranks, {BUILD_FOLDER "/tests/plugins/gpu/pi_" + GetParam()}), on_device(""));
  };
  const Outcome alone = estimate(1);
  EXPECT_STATUS(alone, 0);
  EXPECT_TRUE(alone.out.starts_with("pi is about 3.1")) << alone;
  EXPECT_EQ(estimate(3).out, alone.out);
}

}  // namespace
}  // namespace lockstep::test
