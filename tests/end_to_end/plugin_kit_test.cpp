// Plugins that are built outside this tree.
#include "end_to_end/installed.hpp"
#include "support/conformance.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

using PluginKit = Installed;

TEST_F(PluginKit, ANewPluginBuildsConformsAndTrainsWithNoEdit) {
  const Outcome made = run({command, "new-plugin", "acme_2", folder / "it's new"});
  EXPECT_STATUS(made, 0);
  EXPECT_TRUE(has_all(read_file(folder / "it's new/README.md"),
                      {"LOCKSTEP_BACKEND=acme_2", "='" + tree.string() + "'"}));
  build_project(folder / "it's new");
  const Conformance plugin = conformance({build / "liblockstep_acme_2.so"}, {}, command);
  EXPECT_EQ(plugin.count("lks.", "pass"), kCoreSet) << plugin.outcome;
  EXPECT_STATUS(plugin.outcome, 0);

  EXPECT_STATUS(run({CMAKE_PROGRAM, "--install", build, "--prefix", tree}), 0);
  EXPECT_EQ(run({build / "example"}).out, "the sum is 3000\n");
  const Outcome job = run({command, "run", "-n", "2", "--", "lockstep-fashion", "--epochs", "1",
                           "--train-limit", "2000", "--test-limit", "500", "--progress", "json"},
                          {{"LOCKSTEP_BACKEND", "acme_2"}});
  EXPECT_STATUS(job, 0);
  EXPECT_EQ(last_line(job).at("backend"), "acme_2");
  EXPECT_GT(last_line(job).at("accuracy"), 0.3);
}

TEST_F(PluginKit, NewPluginRefusesAWrongNameAndOverwritesNothing) {
  for (const char* name : {"", "My", "a-b", "a;b", "9", "cpu", "auto"})
    EXPECT_STATUS(run({command, "new-plugin", name, folder / "new"}), 2);
  EXPECT_FALSE(fs::exists(folder / "new"));
  write_file(folder / "new/README.md", "mine");
  EXPECT_STATUS(run({command, "new-plugin", "acme", folder / "new"}), 2);
  EXPECT_EQ(read_file(folder / "new/README.md"), "mine");
}

TEST_F(PluginKit, AProjectInCAloneBuildsAPlugin) {
  write_file(folder / "c/CMakeLists.txt", R"(cmake_minimum_required(VERSION 3.25)
    project(Plain LANGUAGES C)
    find_package(Lockstep REQUIRED)
    lockstep_add_plugin(plain plain_plugin.c)
    target_compile_definitions(lockstep_plain PRIVATE LOCKSTEP_PLUGIN_NAME="plain"))");
  fs::copy(SOURCE_FOLDER "/tests/kernel/plain_plugin.c", folder / "c");
  build_project(folder / "c");
  EXPECT_STATUS(
      conformance({build / "liblockstep_plain.so", "--only", "lks.scale"}, {}, command).outcome, 0);
}

TEST_F(PluginKit, TheOpenClPluginConformsAndTrainsToTheCpusBits) {
  fs::copy(SOURCE_FOLDER "/sdk/examples/opencl", folder / "opencl", fs::copy_options::recursive);
  build_project(folder / "opencl");
  const Variables chosen{{"LOCKSTEP_PLUGIN_PATH", build},
                         {"LOCKSTEP_BACKEND", "opencl"},
                         {"POCL_CACHE_DIR", folder / "cache"}};
  const Conformance plugin = conformance({"opencl"}, chosen, command);
  EXPECT_STATUS(plugin.outcome, 0);
  EXPECT_EQ(plugin.count("lks.", "pass"), kCoreSet);
  EXPECT_EQ(plugin.count("collectives.", "pass"), 0);
  EXPECT_EQ(plugin.checks.at("arithmetic")["status"], "pass");

  const Command flags{"--epochs",     "1",    "--train-limit", "9000",
                      "--test-limit", "1000", "--dropout",     "0.1"};
  const std::string expected = trained(1, flags);
  for (const int ranks : {1, 2}) EXPECT_TRUE(trained(ranks, flags, chosen) == expected) << ranks;
  EXPECT_TRUE(trained_in_turns({chosen, {}, chosen}) == trained_in_turns({{}}));
}

}  // namespace
}  // namespace lockstep::test
