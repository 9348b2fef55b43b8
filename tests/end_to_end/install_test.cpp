#include <regex>
#include <set>

#include "end_to_end/installed.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

TEST_F(Installed, AProgramBuildsAndRunsAgainstTheMovedTree) {
  fs::copy(SOURCE_FOLDER "/sdk/examples/hello", folder / "hello");
  build_project(folder / "hello");
  const Outcome outcome =
      run({tree / "bin/lockstep", "run", "-n", "3", "--", folder / "build/hello"},
          {{"LD_DEBUG", "files"}});
  EXPECT_STATUS(outcome, 0);
  EXPECT_EQ(outcome.out, "3 ranks: 384\n");
  EXPECT_TRUE(has_all(outcome.err, {(tree / "lib/lockstep/liblockstep_cpu.so").string()}));
  EXPECT_EQ(outcome.err.find(BUILD_FOLDER "/"), std::string::npos);
}

TEST_F(Installed, TheReferenceJobRunsFromTheMovedTree) {
  EXPECT_STATUS(run({tree / "bin/lockstep", "run", "-n", "2", "--", "lockstep-fashion", "--epochs",
                     "1", "--train-limit", "300"}),
                0);
}

TEST_F(Installed, HeadersIncludeNoOtherLibrary) {
  const std::regex foreign("#include <(boost|tbb|oneapi|fmt|nlohmann|hwy|dnnl)");
  int headers = 0;
  for (const auto& entry : fs::recursive_directory_iterator(tree / "include")) {
    if (!entry.is_regular_file()) continue;
    ++headers;
    EXPECT_FALSE(std::regex_search(read_file(entry), foreign)) << entry;
  }
  EXPECT_GT(headers, 20);
}

TEST_F(Installed, TheDetailHeadersAreThoseThatOthersInclude) {
  const std::regex line("#include <(lockstep/[a-z/]*detail/[^>]*)>");
  std::set<std::string> installed;
  std::set<std::string> included;
  for (const auto& entry : fs::recursive_directory_iterator(tree / "include")) {
    if (!entry.is_regular_file()) continue;
    if (entry.path().parent_path().filename() == "detail")
      installed.insert(entry.path().lexically_relative(tree / "include"));
    const std::string text = read_file(entry);
    included.insert(std::sregex_token_iterator(text.begin(), text.end(), line, 1), {});
  }
  EXPECT_FALSE(included.empty());
  EXPECT_EQ(installed, included);
}

TEST_F(Installed, APluginExportsOneFunctionAndLinksNothingOfLockstep) {
  for (const auto& plugin : fs::directory_iterator(tree / "lib/lockstep")) {
    if (plugin.path().extension() != ".so") continue;
    const Outcome symbols =
        run({"nm", "--dynamic", "--defined-only", "--just-symbols", plugin.path()});
    const bool is_transport = plugin.path().stem() == "transport_gloo";
    EXPECT_EQ(symbols.out, is_transport ? "lks_open_wire\n" : "lks_plugin_entry\n") << plugin;
    const Outcome libraries = run({"ldd", plugin.path()});
    EXPECT_STATUS(libraries, 0);
    EXPECT_EQ(libraries.out.find("liblockstep"), std::string::npos) << libraries;
  }
}

}  // namespace
}  // namespace lockstep::test
