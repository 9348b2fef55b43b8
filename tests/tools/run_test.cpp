#include <gmock/gmock.h>

#include <csignal>
#include <sstream>

#include "support/errors.hpp"
#include "support/process.hpp"
#include "support/surroundings.hpp"

namespace lockstep::test {
namespace {

using testing::UnorderedElementsAre;

Command shell(int ranks, const std::string& script, const Command& options = {}) {
  return launch(ranks, {"sh", "-c", script}, options);
}

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::vector<std::string> await_lines(const Process& process, std::size_t count) {
  EXPECT_TRUE(eventually([&] { return lines_of(process.out_so_far()).size() >= count; }));
  return lines_of(process.out_so_far());
}

// A zombie has ended too: in a container there may be nobody to reap it.
bool all_end(const std::vector<std::string>& ids) {
  return eventually([&] {
    return std::ranges::all_of(ids, [](const std::string& id) {
      const std::string state = read_file("/proc/" + id + "/stat");
      return state.empty() || state.find(") Z ") != std::string::npos;
    });
  });
}

TEST(Run, TellsEachRankItsPlace) {
  const Outcome outcome =
      run(shell(3, "echo $LOCKSTEP_RANK $LOCKSTEP_LOCAL_RANK $LOCKSTEP_WORLD_SIZE"),
          {{"LOCKSTEP_RANK", "7"}});
  EXPECT_STATUS(outcome, 0);
  EXPECT_THAT(lines_of(outcome.out), UnorderedElementsAre("0 0 3", "1 1 3", "2 2 3"));
  EXPECT_EQ(outcome.err, "");
}

TEST(Run, PassesArgumentsAsText) {
  const Outcome outcome =
      run(launch(1, {"printf", "<%s>", "a b", "", "$HOME;`id`", "--help", "--", "-n", "[1,2]"}));
  EXPECT_EQ(outcome.out, "<a b><><$HOME;`id`><--help><--><-n><[1,2]>");
}

TEST(Run, GivesItsInputToRankZeroAlone) {
  const Outcome outcome = run(shell(2, "echo $LOCKSTEP_RANK:$(cat)"), {}, "hello");
  EXPECT_THAT(lines_of(outcome.out), UnorderedElementsAre("0:hello", "1:"));
}

TEST(Run, StopsTheOthersWhenARankExitsWithAFailure) {
  const Outcome outcome = run(shell(3, "[ $LOCKSTEP_RANK = 1 ] && exit 7; exec sleep 1000"));
  EXPECT_STATUS(outcome, 7);
  EXPECT_THAT(lines_of(outcome.err),
              UnorderedElementsAre(testing::MatchesRegex("lockstep: rank 1 .* with status 7")));
}

TEST(Run, NamesTheSignalThatKilledARank) {
  const Outcome outcome = run(shell(2, "[ $LOCKSTEP_RANK = 0 ] && kill -USR2 $$; exec sleep 1000"));
  EXPECT_STATUS(outcome, 128 + SIGUSR2);
  EXPECT_TRUE(has_all(outcome.err, {"rank 0", "killed by signal", "User defined signal 2"}));
}

TEST(Run, WaitsForTheOthersWhenARankSucceeds) {
  const Outcome outcome = run(shell(2, "[ $LOCKSTEP_RANK = 0 ] || { sleep 0.2; echo late; }"));
  EXPECT_STATUS(outcome, 0);
  EXPECT_EQ(outcome.out, "late\n");
}

TEST(Run, PassesSignalsOn) {
  Process job(shell(2,
                    "trap 'echo noted' USR1; trap 'echo stopped; exit 75' INT; echo ready; "
                    "while :; do sleep 0.01; done"));
  await_lines(job, 2);
  kill(job.id(), SIGUSR1);
  await_lines(job, 4);
  kill(job.id(), SIGINT);
  const Outcome outcome = job.wait();
  EXPECT_STATUS(outcome, 75);
  EXPECT_EQ(outcome.out, "ready\nready\nnoted\nnoted\nstopped\nstopped\n");
}

TEST(Run, KillsARankThatOutstaysTheGrace) {
  Process job(shell(1, "trap '' TERM; echo $$; exec sleep 1000", {"--grace", "0.1"}));
  await_lines(job, 1);
  kill(job.id(), SIGTERM);
  const Outcome outcome = job.wait();
  EXPECT_STATUS(outcome, 128 + SIGKILL);
  EXPECT_TRUE(has_all(outcome.err, {"killing rank 0"}));
}

TEST(Run, LeavesNoChildOfARankBehind) {
  const Outcome outcome = run(shell(2, "sleep 1000 & echo $!"));
  EXPECT_STATUS(outcome, 0);
  ASSERT_EQ(lines_of(outcome.out).size(), 2);
  EXPECT_TRUE(all_end(lines_of(outcome.out)));
}

TEST(Run, TheRanksEndWhenTheLauncherIsKilled) {
  Process job(shell(2, "echo $$; exec sleep 1000"));
  const auto ranks = await_lines(job, 2);
  kill(job.id(), SIGKILL);
  EXPECT_TRUE(all_end(ranks));
}

TEST(Run, WrongUsageIsNamed) {
  const std::string lockstep = BUILD_FOLDER "/bin/lockstep";
  const std::vector<std::pair<Command, std::string>> cases{
      {{lockstep}, "subcommand"},
      {{lockstep, "rnu"}, "no subcommand \"rnu\""},
      {launch(1, {"true"}, {"--grace", "nan"}), "--grace"},
      {launch(0, {"true"}), "-n"},
      {launch(2, {}), "needs a command"},
      {{lockstep, "run", "-n", "2", "true"}, "after --"},
      {launch(2, {"true"}, {"--ranks"}), "--ranks"},
      {launch(2, {"no-such-program"}), "cannot start \"no-such-program\": No such file"}};
  for (const auto& [command, cause] : cases) {
    const Outcome outcome = run(command);
    EXPECT_STATUS(outcome, 2);
    EXPECT_TRUE(has_all(outcome.err, {cause}));
  }
}

TEST(Run, CtrlCEndsAShellsLoopOfJobs) {
  const TemporaryFolder folder;
  write_file(folder / "loop", "for i in 1 2; do " BUILD_FOLDER
                              "/bin/lockstep run -n 2 -- sh -c "
                              "'touch \"$FLAG\"; exec sleep 1000'; done");
  const Outcome outcome =
      run({"sh", "-c", R"({ until [ -e "$FLAG" ]; do sleep 0.01; done; printf '\003'; } |
                                              script -qec 'exec bash "$LOOP"' /dev/null)"},
          {{"FLAG", folder / "flag"}, {"LOOP", folder / "loop"}});
  EXPECT_STATUS(outcome, 128 + SIGINT);
}

TEST(Run, RaisesItsLimitOfOpenFilesOrSaysThatItCannot) {
  const auto under = [](const std::string& limit) {
    return run(
        {"sh", "-c",
         "ulimit " + limit + " 32; " BUILD_FOLDER "/bin/lockstep run -n 26 -- sh -c 'ulimit -n'"});
  };
  EXPECT_TRUE(has_all(under("-Sn").out, {"90\n"}));
  EXPECT_TRUE(has_all(under("-n").err, {"26 ranks need 90 open files"}));
}

}  // namespace
}  // namespace lockstep::test
