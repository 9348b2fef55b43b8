#include "end_to_end/fashion.hpp"

namespace lockstep::test {
namespace {

struct Layout {
  int ranks;
  int threads;
};

struct Job {
  const char* name;
  Command flags;
  std::vector<Layout>
      layouts;  // Each is compared with one rank on one thread, without the variables.
  Variables variables{};
};

Command shortened(Command flags) {
  flags.insert(flags.begin(), {"--epochs", "2", "--train-limit", "3001", "--test-limit", "1001"});
  return flags;
}

std::vector<Job> jobs() {
  std::vector<Layout> all;
  for (const int ranks : {1, 2, 3, 4}) {
    for (const int threads : {1, 2, 4}) all.push_back({ranks, threads});
  }
  const std::vector<Layout> some{{1, 4}, {2, 1}, {3, 2}, {4, 1}};
  return {
      {"TheWholeReferenceJob", {}, {{1, 2}, {2, 1}, {3, 1}}},
      {"Defaults", shortened({}), all},
      {"Dropout", shortened({"--dropout", "0.2"}), all},
      {"SixShards",
       shortened({"--shards", "6", "--dropout", "0.2"}),
       {{2, 2}, {4, 1}, {5, 1}, {6, 1}}},
      {"EightShards", shortened({"--shards", "8"}), {{2, 1}, {3, 2}, {7, 1}, {8, 1}}},
      {"UnevenShards", shortened({"--batch", "75"}), some},  // The last batch has one sample.
      {"LargeShards", shortened({"--batch", "2999"}), some},
      {"Avx2", shortened({"--batch", "130"}), some, {{"LOCKSTEP_CPU_ISA", "avx2"}}},
      {"Portable",
       shortened({"--dropout", "0.2"}),
       {{1, 2}, {3, 1}},
       {{"LOCKSTEP_CPU_ISA", "portable"}}},
      {"HalfPrecision",
       shortened({"--precision", "bf16"}),
       {{2, 1}},
       {{"LOCKSTEP_CPU_ISA", "avx2"}}},
  };
}

using SameBits = testing::TestWithParam<Job>;
INSTANTIATE_TEST_SUITE_P(With, SameBits, testing::ValuesIn(jobs()),
                         [](const auto& test) { return test.param.name; });

TEST_P(SameBits, OnAnyRanksAndThreads) {
  const auto train = [](Layout layout, Variables variables) {
    variables["LOCKSTEP_THREADS"] = std::to_string(layout.threads);
    return trained(layout.ranks, GetParam().flags, variables);
  };
  const std::string expected = train({1, 1}, {});
  ASSERT_GT(expected.size(), 4 * 784 * 256);
  for (const Layout layout : GetParam().layouts) {
    EXPECT_TRUE(train(layout, GetParam().variables) == expected)
        << layout.ranks << " ranks, " << layout.threads << " threads";
  }
}

TEST(SameBitsAcrossAResume, OnAnotherInstructionSet) {
  const auto with = [](const char* isa) { return Variables{{"LOCKSTEP_CPU_ISA", isa}}; };
  EXPECT_TRUE(trained_in_turns({with("portable"), with("avx512"), with("avx2")}) ==
              trained_in_turns({{}}));
}

TEST(OtherBits, ComeFromAnotherSeedOrDropout) {
  const std::string plain = trained(1, shortened({}));
  const std::string seeded = trained(1, shortened({"--seed", "1"}));
  EXPECT_FALSE(seeded == plain);
  EXPECT_TRUE(trained(1, shortened({}), {{"LOCKSTEP_SEED", "1"}}) == seeded);
  EXPECT_FALSE(trained(1, shortened({"--dropout", "0.2"})) == plain);
}

}  // namespace
}  // namespace lockstep::test
