#include "files/folder_lock.hpp"

#include <fmt/format.h>
#include <sys/file.h>

#include <fstream>
#include <thread>

#include <lockstep/error.hpp>

namespace lockstep::detail {

FolderLock::FolderLock(const std::filesystem::path& folder) {
  const auto refuse = [&](std::string_view cause) {
    return Error(ErrorCode::bad_file, fmt::format("cannot lock {}: {}", folder.string(), cause));
  };
  const std::filesystem::path path = folder / "lock";
  file_.reset(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (file_.get() < 0) throw refuse(std::generic_category().message(errno));
  // A job that has just been killed may need a moment to end.
  for (int tries = 0; flock(file_.get(), LOCK_EX | LOCK_NB) != 0; ++tries) {
    if (errno != EWOULDBLOCK) throw refuse(std::generic_category().message(errno));
    if (tries == 200) {
      int holder = 0;
      std::ifstream(path) >> holder;
      throw refuse(fmt::format("another job is using it{}. Give each job a folder of its own.",
                               holder > 0 ? fmt::format(" (process {})", holder) : ""));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  const std::string own = fmt::format("{:<10}\n", getpid());  // Only for that message.
  std::ignore = write(file_.get(), own.data(), own.size());
}

}  // namespace lockstep::detail
