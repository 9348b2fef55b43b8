// The names in a folder of checkpoints, and what a user may give in place of such a folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace lockstep::detail {

// The number rises with each save, since a step may be saved twice.
[[nodiscard]] std::string checkpoint_name(std::int64_t number, std::int64_t step);

// The checkpoints by their numbers. `highest` also counts those that were set aside.
struct FolderContents {
  std::map<std::int64_t, std::filesystem::path> checkpoints;
  std::int64_t highest = 0;
};

[[nodiscard]] FolderContents contents_of(const std::filesystem::path& folder);

// With the home folder for a leading ~, unless the path exists as it is.
[[nodiscard]] std::filesystem::path with_home(const std::filesystem::path& given);

// Throws ErrorCode::bad_file for a path that would be made
// anew or found empty, although the user most likely means checkpoints that exist.
void check_folder(const std::filesystem::path& given);

// For a folder with no checkpoints: a sentence on those that lie next to it, if any.
[[nodiscard]] std::string checkpoints_near(const std::filesystem::path& folder);

}  // namespace lockstep::detail
