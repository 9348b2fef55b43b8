// Reads a regular file from start to end.
#pragma once

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <span>

#include <lockstep/error.hpp>

namespace lockstep::detail {

// Every failure is ErrorCode::bad_file, and names the path.
class InputFile {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit InputFile(std::filesystem::path path)
      : path_(std::move(path)),
        descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail(std::generic_category().message(errno));
    struct stat status{};
    if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
      close(descriptor_);
      fail("it is not a regular file");
    }
    size_ = status.st_size;
  }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { close(descriptor_); }

  [[nodiscard]] std::uint64_t size() const { return size_; }

  void read(std::span<std::byte> into) const {
    while (!into.empty()) {
      const ssize_t got = ::read(descriptor_, into.data(), into.size());
      if (got == 0) fail("it is truncated");
      if (got < 0 && errno != EINTR) fail(std::generic_category().message(errno));
      if (got > 0) into = into.subspan(got);
    }
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw Error(ErrorCode::bad_file, fmt::format("cannot read {}: {}", path_.string(), cause));
  }

 private:
  const std::filesystem::path path_;
  const int descriptor_;
  std::uint64_t size_ = 0;
};

}  // namespace lockstep::detail
