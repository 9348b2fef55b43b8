#include "kernel/envs.hpp"

namespace lockstep::test {
namespace {

class ConfigFiles : public testing::Test {
 protected:
  void write(const std::string& text) const { write_file(fallback, text); }

  // What starting an Env logs.
  static std::string log_of(const Options& options = {}) {
    testing::internal::CaptureStderr();
    const Env env(options);
    return testing::internal::GetCapturedStderr();
  }

  const TemporaryFolder home;
  const std::string fallback = home / "lockstep/envs/default.json";
  const ScopedVariable folder{"XDG_CONFIG_HOME", home.path()};
};

TEST_F(ConfigFiles, EachKeyComesFromTheFirstPlaceThatHasIt) {
  write(
      R"({"seed": 1, "threads": 1, "timeout": 1, "log_level": "error", "deferred.memory": 100, "device": 0})");
  write_file(home / "lockstep/envs/work.json",
             R"({"seed": 2, "threads": 2, "timeout": 2, "deferred": {"memory": 200}})");
  write_file(home / "named.json", R"({"seed": 3, "threads": 3, "timeout": 3})");
  const ScopedVariable conda("CONDA_DEFAULT_ENV", "work");
  const ScopedVariable named("LOCKSTEP_CONFIG", home / "named.json");
  const ScopedVariable seed("LOCKSTEP_SEED", "4");
  const ScopedVariable threads("LOCKSTEP_THREADS", "4");
  const ScopedVariable unset("LOCKSTEP_TIMEOUT", "");
  const Env env(on("deferred", 5));
  EXPECT_EQ(env.threads(), 5);
  EXPECT_EQ(env.settings().seed, 4);
  EXPECT_EQ(env.settings().timeout.count(), 3);
  EXPECT_EQ(env.device().memory_bytes, 200);
  EXPECT_EQ(env.settings().log_level, LogLevel::error);
}

TEST_F(ConfigFiles, ACondaEnvironmentMayBeNamedByItsPath) {
  write_file(home / "lockstep/envs/%2Fopt%2F..%2F50%25.json", R"({"seed": 7})");
  const ScopedVariable conda("CONDA_DEFAULT_ENV", "/opt/../50%/");
  EXPECT_EQ(Env().settings().seed, 7);
  const ScopedVariable longer("CONDA_DEFAULT_ENV", "/" + std::string(300, 'x'));
  EXPECT_EQ(Env().settings().seed, 0);
}

TEST_F(ConfigFiles, AreInTheHomeFolderOrNowhereAndReadingWritesNothing) {
  const ScopedVariable none("XDG_CONFIG_HOME", "");
  const ScopedVariable homeless("HOME", "");
  EXPECT_EQ(Env().settings().seed, 0);
  const ScopedVariable at_home("HOME", home.path());
  EXPECT_EQ(Env().settings().seed, 0);
  EXPECT_TRUE(std::filesystem::is_empty(home.path()));
  write_file(home / ".config/lockstep/envs/default.json", R"({"seed": 7})");
  EXPECT_EQ(Env().settings().seed, 7);
}

TEST_F(ConfigFiles, ThatAreNamedMustExist) {
  const ScopedVariable named("LOCKSTEP_CONFIG", home / "missing.json");
  EXPECT_ERROR(Env(), invalid_setting, "LOCKSTEP_CONFIG", home / "missing.json");
  const ScopedVariable directory("LOCKSTEP_CONFIG", home.path());
  EXPECT_ERROR(Env(), invalid_setting, "Is a directory");
}

std::string utf16(const std::string& text, bool little) {
  std::string wide;
  for (const char letter : text)
    wide += little ? std::string{letter, '\0'} : std::string{'\0', letter};
  return wide;
}

TEST_F(ConfigFiles, WorkAsPeopleSaveThem) {
  const std::string plain = "{\r\n  \"seed\": 7\r\n}\r\n";
  for (const std::string& text :
       std::vector<std::string>{"\xEF\xBB\xBF" + plain, "\xFF\xFE" + utf16(plain, true),
                                "\xFE\xFF" + utf16(plain, false), utf16(plain, true),
                                "// mine\n{/* lucky */ \"seed\": 7} // done",
                                R"({" Seed ": " 7 ", "backend": " CPU", "threads": null})",
                                R"({"seed": 7.0, "timeout": "2.5"})"}) {
    write(text);
    EXPECT_EQ(Env().settings().seed, 7) << text;
  }
  for (const char* nothing : {"", " \r\n", "\xEF\xBB\xBF", "// all gone"}) {
    write(nothing);
    EXPECT_EQ(Env().settings().seed, 0);
  }
  write(R"({"seed": 18446744073709551615})");
  EXPECT_EQ(Env().settings().seed, ~std::uint64_t{0});
}

TEST_F(ConfigFiles, ThatAreWrongGiveTheFileAndTheLineOrKey) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"{\n\"seed\": 1,\n}", "line 3"},
      {R"({"threads": "many"})", "threads is \"many\""},
      {R"({"seed": [1]})", "seed is \"[1]\""},
      {R"({"seed": {"a": 1}})", "seed is"},
      {R"({"seed": 1, "seed": 2})", "\"seed\" twice"},
      {R"({"seed": 1, "SEED": 2})", "\"seed\" twice"},
      {"[]", "one JSON object"},
      {R"({"a": )" + std::string(100'000, '['), "more than 64 deep"},
      {std::string((1 << 20) + 1, ' '), "larger than 1 MiB"}};
  for (const auto& wrong : cases) {
    write(wrong.first);
    EXPECT_ERROR(Env(), invalid_setting, fallback, wrong.second);
  }
}

TEST_F(ConfigFiles, AnUnknownKeyGetsTheNearestKnownOne) {
  write(R"({"thraeds": 1, "deferred.memroy": 1, "other.option": 1})");
  const std::string log = log_of(on("deferred"));
  EXPECT_TRUE(has_all(log, {fallback, "\"thraeds\"", "\"threads\"?", "\"deferred.memory\"?"}));
  EXPECT_EQ(log.find("other"), std::string::npos);
}

TEST_F(ConfigFiles, GivePluginFoldersRelativeToThemselves) {
  write(R"({"plugin_path": ["/nowhere", "../mine"]})");
  std::filesystem::create_directory_symlink(BUILD_FOLDER "/tests/plugins", home / "lockstep/mine");
  EXPECT_EQ(Env({.backend = "deferred"}).settings().backend, "deferred");
}

}  // namespace
}  // namespace lockstep::test
