#include "folder_lock.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <thread>

#include <lockstep/error.hpp>

namespace lockstep::detail {
namespace {

// A record lock does not keep out its own process, which drops it by closing the file even once.
struct Held {
  std::mutex mutex;
  std::set<std::filesystem::path> folders;  // Guarded by mutex.
};

Held& held() {
  static auto* const kHeld = new Held;  // A static object's destructor may still need it.
  return *kHeld;
}

[[noreturn]] void refuse(const std::filesystem::path& folder, std::string_view cause) {
  throw Error(ErrorCode::bad_file, fmt::format("cannot lock {}: {}", folder.string(), cause));
}

}  // namespace

FolderLock::FolderLock(const std::filesystem::path& folder)
    : folder_(std::filesystem::canonical(folder)) {
  if (const std::scoped_lock lock(held().mutex); !held().folders.insert(folder_).second)
    refuse(folder_, "this process is using it already");
  try {
    take();
  } catch (...) {
    release();
    throw;
  }
}

void FolderLock::take() {
  descriptor_ = open((folder_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor_ < 0) refuse(folder_, std::generic_category().message(errno));
  struct flock whole{};
  whole.l_type = F_WRLCK;
  // A job that has just been killed may need a moment to end.
  for (int tries = 0; fcntl(descriptor_, F_SETLK, &whole) != 0; ++tries) {
    if (errno != EAGAIN && errno != EACCES) refuse(folder_, std::generic_category().message(errno));
    if (tries == 200) {
      fcntl(descriptor_, F_GETLK, &whole);
      refuse(folder_,
             fmt::format("another job is using it{}. Give each job a folder of its own.",
                         whole.l_pid > 0 ? fmt::format(" (process {})", whole.l_pid) : ""));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void FolderLock::release() noexcept {
  if (descriptor_ >= 0) close(descriptor_);
  const std::scoped_lock lock(held().mutex);
  held().folders.erase(folder_);
}

}  // namespace lockstep::detail
