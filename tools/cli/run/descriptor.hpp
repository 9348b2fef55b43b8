// Owns a file descriptor.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

namespace lockstep::cli {

class Descriptor {
 public:
  Descriptor() = default;

  // Takes what a system call has returned, and throws if that is a failure.
  Descriptor(int number, const std::string& action) : number_(number) {
    if (number < 0) throw std::system_error(errno, std::generic_category(), "cannot " + action);
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int get() const { return number_; }  // -1 if there is none.

 private:
  int number_ = -1;
};

}  // namespace lockstep::cli
