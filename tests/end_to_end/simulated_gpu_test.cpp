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

TEST_P(SimulatedJob, GivesTheCpusBitsOnAnyRanksAndTransport) {
  const std::string expected = trained(1, steps(3));
  ASSERT_GT(expected.size(), 4 * 784 * 256);
  EXPECT_TRUE(trained(1, steps(3), on_device("seed=1")) == expected);
  EXPECT_TRUE(trained(2, steps(3), on_device("seed=2")) == expected);
  EXPECT_TRUE(trained(3, steps(3), on_device("seed=3")) == expected);
  EXPECT_TRUE(trained(2, steps(3), on_device("seed=4 devices=1")) == expected);
}

TEST_P(SimulatedJob, ResumesFromTheCpuAndBack) {
  EXPECT_TRUE(trained_in_turns({{}, on_device(""), {}}) == trained_in_turns({{}}));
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
