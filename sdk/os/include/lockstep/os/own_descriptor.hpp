// File descriptors that the child of a fork does not keep. It may change at any time.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

namespace lockstep::os {

class OwnDescriptor {
 public:
  OwnDescriptor() = default;
  OwnDescriptor(const OwnDescriptor&) = delete;
  OwnDescriptor& operator=(const OwnDescriptor&) = delete;
  ~OwnDescriptor() { reset(-1); }

  // -1 if there is none, as in a child.
  [[nodiscard]] int get() const noexcept { return number_; }

  // Closes the one that it has, and takes this one. It leaves errno alone.
  void reset(int number) { replace(number, false); }

  // For one that a library closes, at any time. It is then only kept from children.
  void borrow(int number) { replace(number, true); }

 private:
  struct All {
    std::mutex mutex;  // Also held across a fork.
    std::set<OwnDescriptor*> open;
  };

  using File = std::pair<dev_t, ino_t>;

  static File file_of(int number) {
    struct stat status{};
    fstat(number, &status);
    return {status.st_dev, status.st_ino};
  }

  void replace(int number, bool is_borrowed) {
    const int cause = errno;
    const std::scoped_lock lock(all().mutex);
    if (number_ >= 0 && !is_borrowed_) close(number_);
    number_ = number;
    is_borrowed_ = is_borrowed;
    all().open.erase(this);
    if (number >= 0) {
      all().open.insert(this);
      file_ = file_of(number);
      fcntl(number, F_SETFD, FD_CLOEXEC);
    }
    errno = cause;
  }

  static void close_all() {
    for (OwnDescriptor* each : all().open) {
      const int number = std::exchange(each->number_, -1);
      if (file_of(number) == each->file_) close(number);
    }
    all().mutex.unlock();
  }

  static All& all() {
    static All* const kAll = [] {  // A static object's destructor may still need it.
      auto* made = new All;
      pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); }, close_all);
      return made;
    }();
    return *kAll;
  }

  int number_ = -1;
  bool is_borrowed_ = false;
  File file_;
};

}  // namespace lockstep::os
