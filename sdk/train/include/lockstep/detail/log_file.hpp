// A file to which rank 0 adds lines, whichever process that is. It may change at any time.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include <lockstep/communicator.hpp>

namespace lockstep::detail {

// In a job that heals, all ranks append the same lines, and so know where each belongs. A line that
// two of them write then stands once. In another job, only rank 0 needs to. One thread at a time.
class LogFile {
 public:
  // `name` is for errors.
  LogFile(const std::filesystem::path& path, std::string name);

  // All ranks call this together, once rank 0 has cut the file as it likes.
  void open(const Communicator& world);
  void append(const Communicator& world, std::string line);

  // Of the file, after the latest line.
  std::uintmax_t size = 0;

 private:
  struct Stream;
  std::shared_ptr<Stream> stream_;
};

}  // namespace lockstep::detail
