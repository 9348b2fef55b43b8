// Keeps a folder for one holder.
#pragma once

#include <filesystem>

#include <lockstep/os/own_descriptor.hpp>

namespace lockstep::detail {

// A flock on the folder's file "lock", which Linux drops when the process ends, however it ends.
class FolderLock {
 public:
  // Throws ErrorCode::bad_file if another has it.
  explicit FolderLock(const std::filesystem::path& folder);

 private:
  os::OwnDescriptor file_;
};

}  // namespace lockstep::detail
