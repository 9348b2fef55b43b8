// Replaces a file in one step.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace lockstep::detail {

// Writes beside the target, which stays as it was until commit(). A symbolic link is followed.
// Every failure is ErrorCode::bad_file, and names the path.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);

  // Syncs the bytes, renames the file, and syncs its folder.
  void commit();

 private:
  [[noreturn]] void fail(std::string_view cause) const;
  void check(bool succeeded) const;

  const std::filesystem::path shown_;
  std::filesystem::path target_;
  std::filesystem::path draft_;
  bool has_name_ = false;  // Whether the file is there as the draft.
  int descriptor_ = -1;
};

// Makes the names in a folder last through a crash of the host.
void sync_folder(const std::filesystem::path& folder);

}  // namespace lockstep::detail
