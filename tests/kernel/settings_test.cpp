#include <sched.h>

#include <lockstep/os/memory.hpp>
#include <lockstep/os/processors.hpp>

#include "kernel/envs.hpp"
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
                                                        {"LOCKSTEP_TRANSPORT", "tcp"},
                                                        {"LOCKSTEP_ADDRESS", "::1:80"},
                                                        {"LOCKSTEP_ADDRESS", "host:65536"},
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

TEST(Settings, ThePlaceComesWhollyFromTheFirstLauncherThatIsThere) {
  const auto place_with = [&](const Variables& more) {
    for (const auto& [name, value] : more) setenv(name.c_str(), value.c_str(), 1);
    const Placement place = Env().settings().placement;
    return std::array{place.rank, place.world_size, place.local_rank, place.local_size};
  };
  const auto in_turn = [&] {
    const std::array alone{0, 1, 0, 1};
    EXPECT_EQ(place_with({{"SLURM_JOB_ID", "9"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}),
              alone);
    EXPECT_EQ(place_with({{"SLURM_STEP_ID", "4294967290"}, {"SLURM_STEP_NUM_TASKS", "13"}}), alone);
    EXPECT_EQ(place_with({{"SLURM_STEP_ID", "0"},
                          {"SLURM_PROCID", "9"},
                          {"SLURM_NODEID", "2"},
                          {"SLURM_LOCALID", "1"},
                          {"SLURM_STEP_TASKS_PER_NODE", "4(x2),3,2"},
                          {"PMI_RANK", "3"},
                          {"PMI_SIZE", "6"}}),
              (std::array{9, 13, 1, 3}));
    EXPECT_EQ(place_with({{"MPI_LOCALRANKID", "0"}, {"MPI_LOCALNRANKS", "2"}}),
              (std::array{3, 6, 0, 2}));
    EXPECT_EQ(
        place_with({{"OMPI_COMM_WORLD_RANK", "4"}, {"OMPI_COMM_WORLD_SIZE", "5"}, {"RANK", "6"}}),
        (std::array{4, 5, 4, 5}));
    EXPECT_EQ(place_with({{"WORLD_SIZE", "7"},
                          {"MASTER_ADDR", "a"},
                          {"LOCAL_RANK", "2"},
                          {"LOCAL_WORLD_SIZE", "3"}}),
              (std::array{6, 7, 2, 3}));
    EXPECT_EQ(place_with({{"LOCKSTEP_RANK", "1"}, {"LOCKSTEP_WORLD_SIZE", "2"}}),
              (std::array{1, 2, 1, 2}));
    EXPECT_EQ(place_with({{"LOCKSTEP_WORLD_SIZE", "1"}}), alone);
  };
  EXPECT_STATUS(in_new_process(in_turn), 0);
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
  EXPECT_EQ((os::ProcessorBudget{16, std::nullopt}.threads(4, 8)), 4);
  EXPECT_EQ((os::ProcessorBudget{16, 3.5}.threads(1, 2)), 2);
  EXPECT_EQ((os::ProcessorBudget{2, std::nullopt}.threads(8, 8)), 1);
}

TEST(DefaultThreads, TakeTheTightestQuotaOfEitherKindOfControlGroup) {
  const TemporaryFolder root;
  write_file(root / "proc/self/cgroup", "0::/jobs/mine\n");
  write_file(root / "sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
  EXPECT_EQ(os::read_quota(root.path()), std::nullopt);
  write_file(root / "sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  write_file(root / "sys/fs/cgroup/cpu.max", "400000 100000\n");
  EXPECT_EQ(os::read_quota(root.path()), 2.5);

  write_file(root / "proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/id\n");
  write_file(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write_file(root / "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(os::read_quota(root.path()), 0.5);
}

TEST(AvailableMemory, IsTheLeastThatTheHostOrAControlGroupHasLeft) {
  const TemporaryFolder root;
  write_file(root / "proc/meminfo", "MemTotal:  900 kB\nMemAvailable:  100 kB\n");
  write_file(root / "proc/self/cgroup", "0::/job/step\n");
  write_file(root / "sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(os::available_memory(root.path()), 102'400);
  write_file(root / "sys/fs/cgroup/job/memory.max", "50000\n");
  write_file(root / "sys/fs/cgroup/job/memory.stat", "anon 8000\nfile 40000\nshmem 2000\n");
  EXPECT_EQ(os::available_memory(root.path()), 40'000);
}

}  // namespace
}  // namespace lockstep::test
