// `lockstep new-plugin`.
#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <fstream>
#include <sstream>

#include <lockstep/error.hpp>

#include "commands.hpp"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorCode::invalid_setting, message);
}

void check_name(const std::string& name) {
  if (name.empty() || name.size() > 64 || name[0] < 'a' || name[0] > 'z' ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
    refuse(fmt::format(
        "\"{}\" cannot name a backend. Use up to 64 lower-case letters, digits and underscores, "
        "starting with a letter.",
        name));
  }
  for (const char* taken :
       {"auto", "cpu", "cuda", "hip", "job", "kernel", "lks", "tensor", "train"}) {
    if (name == taken)
      refuse(fmt::format("Lockstep itself uses the name \"{}\". Choose another.", name));
  }
}

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (std::size_t at = text.find(from); at != std::string::npos;
       at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
}

std::string for_shell(std::string text) {
  constexpr std::string_view kPlain =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_+-./";
  if (text.find_first_not_of(kPlain) == std::string::npos) return text;
  replace_all(text, "'", R"('\'')");
  return fmt::format("'{}'", text);
}

void write_project(const std::string& name, const fs::path& folder) {
  check_name(name);
  std::error_code failure;
  if (fs::exists(folder, failure) &&
      !(fs::is_directory(folder, failure) && fs::is_empty(folder, failure)))
    refuse(fmt::format("{} exists, and is not an empty folder", folder.string()));
  const fs::path tree = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  const fs::directory_iterator originals(tree / "share/lockstep/template");
  if (fs::create_directories(folder, failure); failure)
    throw Error(ErrorCode::bad_file,
                fmt::format("cannot make \"{}\": {}", folder.string(), failure.message()));

  for (const fs::path& original : originals) {
    std::string text = (std::ostringstream() << std::ifstream(original).rdbuf()).str();
    replace_all(text, "@NAME@", name);
    replace_all(text, "@PREFIX@", for_shell(tree));
    const fs::path path = folder / original.filename();
    if (text.empty() || !(std::ofstream(path) << text << std::flush))
      throw Error(ErrorCode::bad_file, fmt::format("cannot write {}: {}", path.string(),
                                                   std::generic_category().message(errno)));
  }
  const std::string build = for_shell(folder / "build");
  fmt::print(
      "Wrote the {0} backend. Its README.md says how to go on from here:\n"
      "  cmake -S {1} -B {2} -DCMAKE_PREFIX_PATH={3}\n  cmake --build {2}\n  lockstep check "
      "{2}/liblockstep_{0}.so\n",
      name, for_shell(folder), build, for_shell(tree));
}

}  // namespace

void add_new_plugin_command(CLI::App& app) {
  const auto name = std::make_shared<std::string>();
  const auto folder = std::make_shared<std::string>();
  CLI::App& command = *app.add_subcommand("new-plugin", "Write a working backend to start from");
  command.add_option("NAME", *name, "What users will choose it by")->required();
  command.add_option("DIR", *folder, "A new or empty folder")->required();
  command.callback([name, folder] { write_project(*name, *folder); });
}

}  // namespace lockstep::cli
