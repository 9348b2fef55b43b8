#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <filesystem>
#include <map>
#include <stdexcept>
#include <utility>

#include <lockstep/os/text.hpp>
#include <lockstep/os/trace_file.hpp>

namespace lockstep::os {
namespace {

constexpr std::string_view kStart =
    "[\n{\"ph\":\"M\",\"name\":\"lockstep\",\"args\":{\"origin\":\"";
constexpr std::string_view kEnd = "\n]\n";
constexpr off_t kMostTraceBytes = off_t{1} << 30;  // About what Perfetto opens.

enum Byte { kWriting, kPresence };

bool lock_byte(int file, Byte byte, short type, int command = F_OFD_SETLKW) {
  struct flock range{};
  range.l_type = type;
  range.l_start = byte;
  range.l_len = 1;
  int result = 0;
  while ((result = fcntl(file, command, &range)) != 0 && errno == EINTR) continue;
  return result == 0;
}

bool write_at(int file, std::string_view text, off_t place) {
  for (ssize_t count = 0; !text.empty(); text.remove_prefix(count), place += count) {
    count = pwrite(file, text.data(), text.size(), place);
    if (count <= 0) return false;
  }
  return true;
}

// Where the last whole event ends, or -1. A process that is killed as it writes leaves a part of
// one.
off_t end_of_events(int file) {
  const off_t size = lseek(file, 0, SEEK_END);
  const auto tail = [&](off_t most) {
    std::string text(std::clamp<off_t>(size, 0, most), '\0');
    if (pread(file, text.data(), text.size(), size - std::ssize(text)) != std::ssize(text))
      text.clear();
    return text;
  };
  if (tail(std::ssize(kEnd)) == kEnd) return size - std::ssize(kEnd);
  const std::string text = tail(off_t{1} << 20);
  const std::size_t comma = text.rfind(",\n");
  const off_t end = size - static_cast<off_t>(text.size() - comma);
  return comma != std::string::npos && ftruncate(file, end) == 0 ? end : -1;
}

// Why the file must not get this long, or nothing.
std::string obstacle_to(off_t size) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(size, limit.rlim_cur))
    return "it has reached the limit of `ulimit -f`";
  return size > kMostTraceBytes ? "it has reached 1 GiB" : "";
}

}  // namespace

TraceFile& TraceFile::at(const std::string& path) {
  static std::mutex mutex;
  static auto* const kFiles = new std::map<std::string, TraceFile>;
  const std::scoped_lock held(mutex);
  return kFiles->try_emplace(std::filesystem::absolute(path), path).first->second;
}

TraceFile::TraceFile(const std::string& path) {
  const auto check = [&](bool succeeded) {
    if (succeeded) return;
    throw std::runtime_error(fmt::format("cannot write the trace to {}: {}", path,
                                         std::generic_category().message(errno)));
  };
  file_.reset(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  const int file = file_.get();
  check(file >= 0);
  if (!std::filesystem::is_regular_file(path))
    throw std::runtime_error(
        fmt::format("cannot write the trace to {}: it is not a regular file", path));
  check(lock_byte(file, kWriting, F_WRLCK));
  std::string head(kStart.size() + 20, '\0');
  const ssize_t size = pread(file, head.data(), head.size(), 0);
  check(size >= 0);
  if (size > 0 && !head.starts_with(kStart)) {
    throw std::runtime_error(fmt::format(
        "trace is {}, but that file exists and is no trace. Remove it, or name another.", path));
  }
  const bool is_first = lock_byte(file, kPresence, F_WRLCK, F_OFD_SETLK);
  const std::string restarts = variable("LOCKSTEP_RESTART_COUNT");
  if (size == 0 || (is_first && (restarts.empty() || restarts == "0"))) {
    head = fmt::format(
        "{}{}\"}}}}{}", kStart,
        std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(),
        kEnd);
    check(ftruncate(file, 0) == 0 && write_at(file, head, 0));
  }
  std::from_chars(head.data() + kStart.size(), head.data() + head.size(), origin_);
  check(lock_byte(file, kPresence, F_RDLCK) && lock_byte(file, kWriting, F_UNLCK));
}

std::string TraceFile::append(std::string_view events) {
  const std::scoped_lock held(mutex_);
  const int file = file_.get();
  if (!lock_byte(file, kWriting, F_WRLCK)) return std::generic_category().message(errno);
  const off_t end = end_of_events(file);
  std::string obstacle = end < 0 ? "something else has changed the file"
                                 : obstacle_to(end + std::ssize(events) + std::ssize(kEnd));
  if (obstacle.empty() && !write_at(file, std::string(events).append(kEnd), end)) {
    obstacle = std::generic_category().message(errno);
    if (ftruncate(file, end + std::ssize(kEnd)) == 0) write_at(file, kEnd, end);
  }
  lock_byte(file, kWriting, F_UNLCK);
  return obstacle;
}

}  // namespace lockstep::os
