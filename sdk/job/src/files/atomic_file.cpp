#include "files/atomic_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include <lockstep/error.hpp>
#include <lockstep/os/blocked_signals.hpp>

namespace lockstep::detail {

namespace fs = std::filesystem;

AtomicFile::AtomicFile(const fs::path& path) : shown_(path) {
  std::error_code unresolved;
  target_ = fs::weakly_canonical(fs::absolute(path, unresolved), unresolved);
  if (path.empty() || !target_.has_filename())
    fail(unresolved ? unresolved.message() : "it names no file");
  struct stat earlier{};
  const bool exists = stat(target_.c_str(), &earlier) == 0;
  check(exists || errno == ENOENT);
  if (exists && !S_ISREG(earlier.st_mode)) fail("it is not a regular file");

  std::random_device entropy;
  draft_ = target_.parent_path() / fmt::format(".lockstep-{:08x}{:08x}.part", entropy(), entropy());
  // A file with no name cannot be left behind by a crash. Not every file system has those.
  descriptor_ = open(target_.parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
  has_name_ = descriptor_ < 0;
  if (has_name_) descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  check(descriptor_ >= 0);
  if (exists) fchmod(descriptor_, earlier.st_mode & 0777U);
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (has_name_) unlink(draft_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  const bool is_large = bytes.size() >= (1U << 20U);
  const os::BlockedSignals blocked;
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    if (written > 0) bytes = bytes.subspan(written);
  }
  // The disk starts on these while the next are being prepared. commit() reports any failure.
  if (is_large) sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
}

void AtomicFile::commit() {
  check(fsync(descriptor_) == 0);
  const auto link_as = [&](const fs::path& name) {
    return linkat(AT_FDCWD, fmt::format("/proc/self/fd/{}", descriptor_).c_str(), AT_FDCWD,
                  name.c_str(), AT_SYMLINK_FOLLOW) == 0;
  };
  if (!has_name_ && !link_as(target_)) {  // A link replaces nothing.
    check(errno == EEXIST && link_as(draft_));
    has_name_ = true;
  }
  if (has_name_) check(rename(draft_.c_str(), target_.c_str()) == 0);
  has_name_ = false;
  sync_folder(target_.parent_path());
}

void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // A folder may be writable without being readable, and some file systems cannot sync one.
  const bool is_done =
      descriptor >= 0 ? fsync(descriptor) == 0 || errno == EINVAL : errno == EACCES;
  const int cause = errno;
  if (descriptor >= 0) close(descriptor);
  if (!is_done)
    throw Error(ErrorCode::bad_file, fmt::format("cannot sync {}: {}", folder.string(),
                                                 std::generic_category().message(cause)));
}

void AtomicFile::fail(std::string_view cause) const {
  throw Error(ErrorCode::bad_file, fmt::format("cannot write {}: {}", shown_.string(), cause));
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) fail(std::generic_category().message(errno));
}

}  // namespace lockstep::detail
