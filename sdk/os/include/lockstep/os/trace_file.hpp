// A file that all ranks of a job add events to, and that is a whole JSON array after each addition.
//
// Protocol. A process holds a shared lock on one byte until it ends. One that finds no such lock is
// a job's first, and starts the file anew. A lock on another byte lets one process write at a time.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include <lockstep/os/own_descriptor.hpp>

namespace lockstep::os {

// Thread-safe.
class TraceFile {
 public:
  // The one for this path, which lasts as long as the process. Throws std::runtime_error.
  [[nodiscard]] static TraceFile& at(const std::string& path);

  explicit TraceFile(const std::string& path);

  // When the file's times start, in nanoseconds since 1970.
  [[nodiscard]] std::int64_t origin() const { return origin_; }

  // Each event starts with a comma. Returns why it takes no more, or nothing.
  [[nodiscard]] std::string append(std::string_view events);

 private:
  std::mutex mutex_;
  OwnDescriptor file_;
  std::int64_t origin_ = 0;
};

}  // namespace lockstep::os
