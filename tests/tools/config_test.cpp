#include <nlohmann/json.hpp>

#include <deque>

#include "support/errors.hpp"
#include "support/process.hpp"
#include "support/surroundings.hpp"

namespace lockstep::test {
namespace {

using Json = nlohmann::json;

class ConfigCommand : public testing::Test {
 protected:
  static Command command(Command words) {
    words.insert(words.begin(), {BUILD_FOLDER "/bin/lockstep", "config"});
    return words;
  }
  static Outcome config(const Command& words, const Variables& variables = {}) {
    return run(command(words), variables);
  }
  [[nodiscard]] Json saved(const std::string& name = "default") const {
    return Json::parse(read_file(home / ("lockstep/envs/" + name + ".json")));
  }

  const TemporaryFolder home;
  const std::string fallback = home / "lockstep/envs/default.json";
  const ScopedVariable folder{"XDG_CONFIG_HOME", home.path()};
  const ScopedVariable plugins{"LOCKSTEP_PLUGIN_PATH", BUILD_FOLDER "/tests/plugins"};
};

TEST_F(ConfigCommand, SetsTheFileOfTheActiveEnvironmentOrTheDefault) {
  const Variables in_conda{{"CONDA_DEFAULT_ENV", "work"}};
  EXPECT_STATUS(config({"set", "backend", " Deferred"}, in_conda), 0);
  EXPECT_STATUS(config({"set", "deferred.memory", "4096"}, in_conda), 0);
  EXPECT_STATUS(config({"set", "seed", "7", "--default"}, in_conda), 0);
  EXPECT_STATUS(config({"set", "deferred.fault", "a \"b\" {c} $d é"}), 0);
  EXPECT_EQ(saved("work"), (Json{{"backend", "deferred"}, {"deferred.memory", 4096}}));
  EXPECT_EQ(saved(), (Json{{"seed", 7}, {"deferred.fault", "a \"b\" {c} $d é"}}));

  const Json shown = Json::parse(
      config({"show", "--json"}, {{"CONDA_DEFAULT_ENV", "work"}, {"LOCKSTEP_THREADS", "3"}}).out);
  EXPECT_EQ(shown["seed"], (Json{{"value", 7}, {"source", fallback}}));
  EXPECT_EQ(shown["backend"]["source"], home / "lockstep/envs/work.json");
  EXPECT_EQ(shown["threads"], (Json{{"value", 3}, {"source", "LOCKSTEP_THREADS"}}));
  EXPECT_EQ(shown["deferred.faulty_copy"], (Json{{"value", 0}, {"source", "default"}}));
  EXPECT_TRUE(has_all(config({"show"}).out, {"seed", fallback, "timeout", "600"}));
}

TEST_F(ConfigCommand, KeepsOtherKeysAndTheFileWithItsComments) {
  const std::string earlier =
      R"({"SEED": 1, /* mine */ "future": [1, 2], "deferred": {"memory": 1, "fault": "x"}})";
  write_file(fallback, earlier);
  EXPECT_TRUE(has_all(config({"set", "seed", "2"}).err, {"comments", fallback + ".bak"}));
  EXPECT_EQ(read_file(fallback + ".bak"), earlier);
  EXPECT_STATUS(config({"unset", "deferred.memory"}), 0);
  EXPECT_EQ(saved(), Json::parse(R"({"seed": 2, "future": [1, 2], "deferred": {"fault": "x"}})"));
}

TEST_F(ConfigCommand, RefusesAWrongKeyOrValueAndWritesNothing) {
  const std::vector<std::array<std::string, 3>> cases{
      {"threads", "0", "from 1 to 255"},
      {"backend", "cup", "\"cpu\"?"},
      {"sed", "1", "\"seed\"?"},
      {"timeout", "0", "above 0"},
      {"seed", "", "unset"},
      {"deferred.memory", "much", "whole number"},
      {"deferred.memroy", "1", "\"deferred.memory\"?"}};
  for (const auto& [key, value, cause] : cases) {
    const Outcome outcome = config({"set", key, value});
    EXPECT_STATUS(outcome, 2);
    EXPECT_TRUE(has_all(outcome.err, {cause}));
  }
  EXPECT_STATUS(config({"unset", "seed"}), 0);
  EXPECT_TRUE(std::filesystem::is_empty(home.path()));
  write_file(fallback, "{broken");
  EXPECT_STATUS(config({"set", "seed", "1"}), 2);
  EXPECT_EQ(read_file(fallback), "{broken");
}

TEST_F(ConfigCommand, CanMendAWrongValue) {
  write_file(fallback, R"({"threads": "many", "backend": "gone"})");
  EXPECT_STATUS(config({"set", "threads", "2"}), 0);
  EXPECT_TRUE(has_all(config({"show"}).err, {"no backend named \"gone\""}));
  EXPECT_STATUS(config({"set", "backend", "cpu"}), 0);
  EXPECT_STATUS(config({"show"}), 0);
}

TEST_F(ConfigCommand, WarnsWhenAVariableHidesTheValue) {
  EXPECT_EQ(config({"set", "seed", "1"}).err, "");
  EXPECT_TRUE(has_all(config({"set", "seed", "1"}, {{"LOCKSTEP_SEED", "2"}}).err,
                      {"LOCKSTEP_SEED", "hides"}));
}

TEST_F(ConfigCommand, WritersAtOnceLoseNoKey) {
  std::deque<Process> writers;
  for (const char* key : {"seed", "threads", "timeout", "device"})
    writers.emplace_back(command({"set", key, "1"}));
  for (Process& writer : writers) EXPECT_STATUS(writer.wait(), 0);
  EXPECT_EQ(saved().size(), 4);
}

TEST_F(ConfigCommand, PointsOutWhatIsMisspelt) {
  write_file(
      fallback,
      R"({"cpu": {"nope": 1}, "defered": {"memory": 1}, "elsewhere.x": 1, "plugin_path": " ~/gone : /"})");
  const Outcome shown = config({"show"});
  EXPECT_TRUE(has_all(shown.err, {"unknown key \"cpu.nope\"", "Did you mean \"deferred\"?"}));
  EXPECT_EQ(shown.err.find("elsewhere"), std::string::npos);
  EXPECT_TRUE(has_all(config({"unset", "threds"}).err, {"\"threads\"?"}));
  EXPECT_EQ(run({BUILD_FOLDER "/bin/lockstep", "plugins"},
                {{"LOCKSTEP_PLUGIN_PATH", ""}, {"HOME", "/home/x"}})
                .err,
            "lockstep: warning: plugin_path has /home/x/gone, which is no folder\n");
  EXPECT_STATUS(config({"set", "seed", "3"}, {{"LOCKSTEP_CONFIG", "/missing"}}), 0);
  EXPECT_EQ(saved()["seed"], 3);
}

TEST_F(ConfigCommand, OnlyRankZeroWrites) {
  EXPECT_STATUS(
      run(launch(3, {"sh", "-c", BUILD_FOLDER "/bin/lockstep config set seed 1$LOCKSTEP_RANK"})),
      0);
  EXPECT_EQ(saved()["seed"], 10);
}

TEST_F(ConfigCommand, AJobSaysOnceWhichFileChoseItsBackend) {
  config({"set", "backend", "cpu"});
  const Outcome outcome =
      run(launch(2, {"lockstep-fashion", "--epochs", "0", "--test-limit", "9"}));
  EXPECT_STATUS(outcome, 0);
  EXPECT_EQ(outcome.err, "lockstep: rank 0: the backend is cpu (set by " + fallback + ")\n");
}

}  // namespace
}  // namespace lockstep::test
