// A file descriptor that the child of a fork does not keep. It may change at any time.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

namespace lockstep::plugin::detail {

class OwnDescriptor {
 public:
  OwnDescriptor() = default;
  OwnDescriptor(const OwnDescriptor&) = delete;
  OwnDescriptor& operator=(const OwnDescriptor&) = delete;
  ~OwnDescriptor() { reset(-1); }

  // -1 if there is none, as in a child.
  [[nodiscard]] int get() const noexcept { return number_; }

  // Closes the one that it has, and takes this one. It leaves errno alone.
  void reset(int number) {
    const int cause = errno;
    const std::scoped_lock lock(all().mutex);
    if (number_ >= 0) close(number_);
    number_ = number;
    all().open.erase(this);
    if (number >= 0) all().open.insert(this);
    errno = cause;
  }

 private:
  struct All {
    std::mutex mutex;  // Also held across a fork.
    std::set<OwnDescriptor*> open;
  };

  static All& all() {
    static All* const kAll = [] {  // A static object's destructor may still need it.
      auto* made = new All;
      pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); },
                     [] {
                       for (OwnDescriptor* each : all().open)
                         close(std::exchange(each->number_, -1));
                       all().mutex.unlock();
                     });
      return made;
    }();
    return *kAll;
  }

  int number_ = -1;
};

}  // namespace lockstep::plugin::detail
