#include <gtest/gtest.h>

#include <csignal>

#include "support/errors.hpp"
#include "support/process.hpp"
#include "support/surroundings.hpp"

namespace lockstep::test {
namespace {

TEST(Heat, MatchesTheExactAnswerWithTheSameBitsOnAnyRanksAndAcrossKills) {
  const TemporaryFolder folder;
  const Outcome alone = run({BUILD_FOLDER "/bin/lockstep-heat", folder / "expected"});
  EXPECT_STATUS(alone, 0);
  // The five-point stencil is off by about h^2 / 3 on this plate.
  EXPECT_LT(std::stod(alone.out.substr(alone.out.rfind(' '))), 1.5e-4) << alone;

  const Command command{"lockstep-heat", folder / "plate", folder / "saved"};
  for (const int ranks : {2, 3, 4}) {
    EXPECT_EQ(run(launch(ranks, {"lockstep-heat", folder / "plate"})).out, alone.out);
    EXPECT_TRUE(read_file(folder / "plate") == read_file(folder / "expected"));
    std::filesystem::remove_all(folder / "saved");
    Process killed(launch(ranks, command));
    ASSERT_TRUE(eventually([&] {  // For a checkpoint beside the lock and a draft.
      std::error_code missing;
      return std::distance(std::filesystem::directory_iterator(folder / "saved", missing), {}) >= 3;
    }));
    kill(killed.id(), SIGKILL);
    killed.wait();
    std::filesystem::remove(folder / "plate");
    EXPECT_EQ(run(launch(5 - ranks, command)).out, alone.out);
    EXPECT_TRUE(read_file(folder / "plate") == read_file(folder / "expected"));
  }
}

TEST(Soak, AShortRunFindsNoHangOrphanOrLeftoverFile) {
  const std::string script = SOURCE_FOLDER "/tools/soak.py";
  const std::string programs = BUILD_FOLDER "/bin";
  const Outcome outcome = run({NUMPY_PYTHON, script, "--jobs", "16", "--programs", programs});
  EXPECT_STATUS(outcome, 0);
  EXPECT_TRUE(has_all(outcome.out, {"16 jobs", "-9: the launcher is killed"}));
}

TEST(Soak, AShortRunOfHealingChangesNoBit) {
  const std::string script = SOURCE_FOLDER "/tools/soak_healing.py";
  const std::string programs = BUILD_FOLDER "/bin";
  const Outcome outcome =
      run({NUMPY_PYTHON, "-B", script, "--faults", "15", "--programs", programs});
  EXPECT_STATUS(outcome, 0);
  EXPECT_TRUE(has_all(outcome.out, {"15 faults, and no hang"}));
}

}  // namespace
}  // namespace lockstep::test
