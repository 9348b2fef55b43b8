#include "checkpoints/checkpoint_paths.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cinttypes>
#include <cstdio>
#include <optional>

#include <lockstep/error.hpp>
#include <lockstep/os/text.hpp>

#include "checkpoints/checkpoint_format.hpp"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

struct Name {
  std::int64_t number = 0;
  bool is_exact = false;  // Nothing has been added to it.
};

std::optional<Name> parse_name(const fs::path& path) {
  std::int64_t number = 0;
  std::int64_t step = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the name is made again.
  if (std::sscanf(path.filename().c_str(), "%15" SCNd64 "-step-%" SCNd64, &number, &step) != 2)
    return std::nullopt;
  return Name{number, path.filename() == checkpoint_name(number, step)};
}

// As ~user, $NAME and ${NAME} are.
bool is_unexpanded(std::string_view name) {
  const bool has_braces = name.starts_with("${") && name.ends_with('}');
  if (!name.starts_with('~') && !name.starts_with('$')) return false;
  return std::ranges::all_of(
      has_braces ? name.substr(2, name.size() - 3) : name.substr(1),
      [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; });
}

// A neighbour of the user's folder may be anything, and unreadable too.
bool has_checkpoints(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / "lock", ignored) &&
         fs::directory_iterator(folder, ignored) != fs::directory_iterator() &&
         !contents_of(folder).checkpoints.empty();
}

}  // namespace

std::string checkpoint_name(std::int64_t number, std::int64_t step) {
  return fmt::format("{:06}-step-{}", number, step);
}

FolderContents contents_of(const fs::path& folder) {
  FolderContents contents;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::optional<Name> name = parse_name(path);
    if (!name) continue;
    contents.highest = std::max(contents.highest, name->number);
    if (name->is_exact) contents.checkpoints.emplace(name->number, path);
  }
  return contents;
}

fs::path with_home(const fs::path& given) {
  std::error_code ignored;
  const std::string home = os::variable("HOME");
  if (given.empty() || *given.begin() != "~" || home.empty() || fs::exists(given, ignored))
    return given;
  return home + given.string().substr(1);
}

void check_folder(const fs::path& given) {
  const auto refuse = [&](std::string_view cause) {
    throw Error(ErrorCode::bad_file,
                fmt::format("cannot use \"{}\" for checkpoints: {}", given.string(), cause));
  };
  if (given.empty()) refuse("the path is empty");
  if (!fs::exists(given)) {
    const std::string text = given.string();
    const std::string first = given.begin()->string();
    if (is_unexpanded(first)) {
      refuse(
          fmt::format("no shell has expanded {}. If that is its name, put ./ before it.", first));
    } else if (first.ends_with(':') && text.starts_with(first + "//")) {
      refuse("it is a URL. Give a folder of a mounted file system.");
    }
    const std::string bare = os::trimmed(text);
    if (!bare.empty() && has_checkpoints(bare))
      refuse(fmt::format("there are checkpoints in \"{}\", with no white space round it", bare));
  }

  fs::path real = fs::weakly_canonical(fs::absolute(given));
  if (!real.has_filename()) real = real.parent_path();
  if (fs::is_directory(real) && !contents_of(real).checkpoints.empty()) return;
  if (const fs::path one = fs::is_regular_file(real) ? real.parent_path() : real;
      is_checkpoint(one) || parse_name(one).value_or(Name()).is_exact) {
    refuse(fmt::format(
        "it names one checkpoint, and not a folder of them. {}To go on from this one, copy it into "
        "a new folder as {}, and give that folder.",
        has_checkpoints(one.parent_path())
            ? fmt::format("To go on from the newest, give \"{}\". ", one.parent_path().string())
            : "",
        parse_name(one).value_or(Name()).is_exact ? one.filename().string()
                                                  : checkpoint_name(1, 0)));
  }
}

std::string checkpoints_near(const fs::path& folder) {
  const auto sentence = [](const fs::path& other) {
    return fmt::format("To go on from those in {}, give that folder.", other.string());
  };
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (has_checkpoints(path)) return sentence(path);
    if (is_checkpoint(path) && path.extension() != ".damaged") {
      return fmt::format("{} is passed over for its name. To go on from it, rename it to {}.",
                         path.filename().string(), checkpoint_name(1, 0));
    }
  }
  return has_checkpoints(folder.parent_path()) ? sentence(folder.parent_path()) : "";
}

}  // namespace lockstep::detail
