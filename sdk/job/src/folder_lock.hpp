// Keeps a folder for one holder.
#pragma once

#include <filesystem>

namespace lockstep::detail {

// A record lock on the folder's file "lock". Linux drops it when the process ends, however it ends,
// and unlike a flock it does not live on in a forked child.
class FolderLock {
 public:
  // Throws ErrorCode::bad_file if another has it.
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() { release(); }

 private:
  void take();
  void release() noexcept;

  const std::filesystem::path folder_;
  int descriptor_ = -1;
};

}  // namespace lockstep::detail
