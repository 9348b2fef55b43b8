#include "run/relay.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>

#include <cstdlib>

#include "run/options.hpp"

namespace lockstep::cli {
namespace {

constexpr std::size_t kTailBytes = 2048;
constexpr int kTailLines = 10;

bool have_one_target() {
  struct stat out{};
  struct stat err{};
  return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
         out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

// Both leave the launcher's end first.
std::array<Descriptor, 2> open_pipe() {
  std::array<int, 2> ends{-1, -1};
  std::ignore = pipe2(ends.data(), O_CLOEXEC);
  return {Descriptor(ends[0], "make a pipe"), Descriptor(ends[1], "make a pipe")};
}

std::array<Descriptor, 2> open_terminal(int like) {
  const int number = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  if (number < 0) return open_pipe();
  Descriptor master(number, "open a terminal");
  unlockpt(number);
  Descriptor slave(ioctl(number, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC), "open a terminal");
  if (winsize size{}; ioctl(like, TIOCGWINSZ, &size) == 0) ioctl(number, TIOCSWINSZ, &size);
  if (termios modes{}; tcgetattr(slave.get(), &modes) == 0) {
    modes.c_oflag &= ~OPOST;  // The real terminal does that.
    tcsetattr(slave.get(), TCSANOW, &modes);
  }
  return {std::move(master), std::move(slave)};
}

bool write_all(int target, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(target, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR && errno != EAGAIN) return false;
    if (pollfd writable{target, POLLOUT, 0}; written < 0) poll(&writable, 1, -1);
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

}  // namespace

Relay::Relay(int first_rank, int ranks, const std::filesystem::path& log_dir, int attempt)
    : records_(ranks), finished_(eventfd(0, EFD_CLOEXEC), "relay output") {
  const int targets = have_one_target() ? 1 : 2;  // One channel keeps the order between the two.
  for (int rank = 0; rank < ranks; ++rank) {
    for (int target = STDOUT_FILENO; target <= targets; ++target) {
      auto [from, rank_end] = isatty(target) != 0 ? open_terminal(target) : open_pipe();
      fcntl(from.get(), F_SETFL, O_NONBLOCK);
      channels_.push_back({rank, target, std::move(from), std::move(rank_end)});
    }
    if (log_dir.empty()) continue;
    const std::string path = log_dir / fmt::format("rank-{}.log", first_rank + rank);
    records_[rank].log = {open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666),
                          "write " + path};
    if (attempt > 0)
      write_all(records_[rank].log.get(), fmt::format("lockstep: restart {}\n", attempt));
  }
}

std::array<int, 2> Relay::ends_of(int rank) const {
  const std::size_t each = channels_.size() / records_.size();
  return {channels_[rank * each].rank_end.get(), channels_[rank * each + each - 1].rank_end.get()};
}

void Relay::start(bool keeps_ends) {
  for (Channel& channel : channels_) {
    if (!keeps_ends) channel.rank_end = {};
  }
  thread_ = std::thread(&Relay::serve, this);
}

void Relay::print(int rank, const std::string& text) {
  latest_printed_ = std::async(std::launch::async,
                               [earlier = latest_printed_, end = ends_of(rank)[0], text]() mutable {
                                 if (earlier.valid()) std::exchange(earlier, {}).wait();
                                 write_all(end, text);
                               });
  latest_printed_.wait_for(std::chrono::milliseconds(200));
}

bool Relay::pass_on(Channel& channel) {
  std::array<char, 65536> chunk;  // A whole pipe, so that no write of a rank is cut in two.
  const ssize_t size = read(channel.from.get(), chunk.data(), chunk.size());
  if (size <= 0) {
    if (size == 0 || (errno != EAGAIN && errno != EINTR)) channel.from = {};
    return false;
  }
  const std::string_view bytes(chunk.data(), size);
  Record& record = records_[channel.rank];
  record.tail.append(bytes).erase(0, record.tail.size() - std::min(kTailBytes, record.tail.size()));
  if (record.log.get() >= 0 && !write_all(record.log.get(), bytes)) {
    say(fmt::format("warning: cannot write the log of rank {}: {}", channel.rank,
                    std::generic_category().message(errno)));
    record.log = {};
  }
  // If nobody reads any more, the rank finds that out as it would with no launcher in between.
  if (!write_all(channel.target, bytes) && errno == EPIPE) channel.from = {};
  return true;
}

void Relay::serve() {
  std::vector<pollfd> waits(channels_.size() + 1, {finished_.get(), POLLIN, 0});
  while (waits.back().revents == 0) {
    for (std::size_t i = 0; i < channels_.size(); ++i) waits[i].fd = channels_[i].from.get();
    if (poll(waits.data(), waits.size(), -1) < 0) continue;
    for (std::size_t i = 0; i < channels_.size(); ++i) {
      if (waits[i].revents != 0) pass_on(channels_[i]);
    }
  }
  for (Channel& channel : channels_) {
    while (pass_on(channel)) continue;
  }
}

void Relay::finish() {
  if (!thread_.joinable()) return;
  if (latest_printed_.valid()) latest_printed_.wait();
  eventfd_write(finished_.get(), 1);
  thread_.join();
}

std::string Relay::last_lines(int rank) const {
  std::string shown;
  std::string_view rest = records_[rank].tail;
  for (int count = 0; !rest.empty() && count < kTailLines;) {
    const std::size_t start = rest.rfind('\n') + 1;
    std::string_view line = rest.substr(start);
    rest = rest.substr(0, start > 0 ? start - 1 : 0);
    if (line.ends_with('\r')) line.remove_suffix(1);
    line.remove_prefix(line.rfind('\r') + 1);  // A progress bar draws over itself.
    if (line.empty()) continue;
    shown.insert(0, fmt::format("\n  | {}", line));
    ++count;
  }
  return shown;
}

}  // namespace lockstep::cli
