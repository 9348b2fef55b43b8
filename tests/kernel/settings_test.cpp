#include <sched.h>

#include "kernel/envs.hpp"
#include "processors.hpp"
#include "support/ranks.hpp"

namespace lockstep::test {
namespace {

TEST(Backend, ComesFromTheCodeThenTheVariableThenTheDefault) {
  const ScopedVariable path("LOCKSTEP_PLUGIN_PATH", "/nowhere::" BUILD_FOLDER "/tests/plugins");
  EXPECT_EQ(Env().settings().backend, "cpu");
  const ScopedVariable backend("LOCKSTEP_BACKEND", " Deferred ");
  EXPECT_EQ(Env().settings().backend, "deferred");
  EXPECT_EQ(Env({.backend = "cpu"}).settings().backend, "cpu");
  const ScopedVariable empty("LOCKSTEP_BACKEND", "");
  EXPECT_EQ(Env().settings().backend, "cpu");
}

TEST(Backend, ThatIsUnknownListsTheInstalledOnes) {
  const ScopedVariable backend("LOCKSTEP_BACKEND", "cup");
  EXPECT_ERROR(Env(), invalid_setting,
               R"(no backend named "cup" (set by LOCKSTEP_BACKEND). Did you mean "cpu"?)",
               "installed: cpu");
  EXPECT_ERROR(Env({.backend = "../lockstep/liblockstep_cpu.so"}), invalid_setting,
               "no backend named");
}

TEST(Backend, IsNeverSoughtInTheWorkingFolder) {
  const Outcome outcome = in_new_process([] {
    std::filesystem::current_path(BUILD_FOLDER "/tests/plugins");
    EXPECT_ERROR(Env({.backend = "deferred", .plugin_path = ":"}), invalid_setting,
                 "no backend named");
  });
  EXPECT_STATUS(outcome, 0);
}

TEST(Backend, ThatCannotStartIsAnErrorWithTheCause) {
  EXPECT_ERROR(Env(on("deviceless")), no_device,
               "cannot start the deviceless backend: the driver is missing");
  EXPECT_ERROR(Env(on("future")), failed, "liblockstep_future.so", "version 2 of the plugin ABI");
  EXPECT_ERROR(Env(on("incomplete")), failed, "lacks event_query");
  EXPECT_ERROR(Env(on("entryless")), failed, "does not export lks_plugin_entry");
  const TemporaryFolder folder;
  write_file(folder / "liblockstep_text.so", "not a library");
  EXPECT_ERROR(Env({.backend = "text", .plugin_path = folder.path()}), failed,
               "liblockstep_text.so", "not a shared library");
}

TEST(Settings, AWrongValueIsNamedWithItsSource) {
  for (const auto& wrong :
       std::vector<std::pair<const char*, const char*>>{{"LOCKSTEP_THREADS", "0"},
                                                        {"LOCKSTEP_THREADS", "two"},
                                                        {"LOCKSTEP_THREADS", "1.5"},
                                                        {"LOCKSTEP_SEED", "-1"},
                                                        {"LOCKSTEP_SEED", "18446744073709551616"},
                                                        {"LOCKSTEP_TIMEOUT", "nan"},
                                                        {"LOCKSTEP_TIMEOUT", "0"},
                                                        {"LOCKSTEP_LOG_LEVEL", "loud"},
                                                        {"LOCKSTEP_DEVICE", "1"},
                                                        {"LOCKSTEP_RANK", "1"}}) {
    const ScopedVariable variable(wrong.first, wrong.second);
    EXPECT_ERROR(Env(), invalid_setting, wrong.first, wrong.second, "must be");
  }
  EXPECT_ERROR(Env({.threads = -1}), invalid_setting, "threads is \"-1\" (set by the code)");
}

TEST(Settings, APluginsOptionsAreCheckedAndReachIt) {
  const ScopedVariable memory("LOCKSTEP_DEFERRED_MEMORY", "4096");
  EXPECT_EQ(Env(on("deferred")).device().memory_bytes, 4096);
  EXPECT_ERROR(Env(on("deferred", 1, {{"deferred.memory", "much"}})), invalid_setting,
               "deferred.memory is \"much\"");
  EXPECT_ERROR(Env(on("deferred", 1, {{"deferred.memroy", "1"}})), invalid_setting,
               "Did you mean \"deferred.memory\"?");
}

TEST(Settings, TheDeviceFollowsTheLocalRank) {
  const ScopedVariable size("LOCKSTEP_WORLD_SIZE", "4");
  const ScopedVariable rank("LOCKSTEP_RANK", "3");
  EXPECT_EQ(Env(on("deferred")).device().uuid[0], 1);
  const ScopedVariable device("LOCKSTEP_DEVICE", "0");
  EXPECT_EQ(Env(on("deferred")).device().uuid[0], 0);
}

TEST(DefaultThreads, FollowTheAffinityMask) {
  const Outcome outcome = in_new_process([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(Env().threads(), 1);
  });
  EXPECT_STATUS(outcome, 0);
}

TEST(DefaultThreads, DivideTheMaskAndTheQuotaAmongRanks) {
  EXPECT_EQ((detail::ProcessorBudget{16, std::nullopt}.threads(4, 8)), 4);
  EXPECT_EQ((detail::ProcessorBudget{16, 3.5}.threads(1, 2)), 2);
  EXPECT_EQ((detail::ProcessorBudget{2, std::nullopt}.threads(8, 8)), 1);
}

TEST(DefaultThreads, TakeTheTightestQuotaOfEitherKindOfControlGroup) {
  const TemporaryFolder root;
  write_file(root / "proc/self/cgroup", "0::/jobs/mine\n");
  write_file(root / "sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
  EXPECT_EQ(detail::read_quota(root.path()), std::nullopt);
  write_file(root / "sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  write_file(root / "sys/fs/cgroup/cpu.max", "400000 100000\n");
  EXPECT_EQ(detail::read_quota(root.path()), 2.5);

  write_file(root / "proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/id\n");
  write_file(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write_file(root / "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(detail::read_quota(root.path()), 0.5);
}

}  // namespace
}  // namespace lockstep::test
