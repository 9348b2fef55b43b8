#include <fmt/format.h>

#include <fstream>

#include <lockstep/detail/log_file.hpp>
#include <lockstep/detail/sharing.hpp>
#include <lockstep/detail/transaction.hpp>
#include <lockstep/os/blocked_signals.hpp>

namespace lockstep::detail {

struct LogFile::Stream {
  std::filesystem::path path;
  std::string name;
  std::ofstream file{};

  // 0 for a pipe.
  [[nodiscard]] std::uintmax_t size() const {
    std::error_code failure;
    const std::uintmax_t found = std::filesystem::file_size(path, failure);
    return failure ? 0 : found;
  }

  // At a place of its own, even a rank 0 that was given up and wakes again writes only what is
  // there.
  void open(std::optional<std::uintmax_t> offset) {
    file.open(path, std::ios::app);
    if (!offset || !file || !std::filesystem::is_regular_file(path)) return;
    file = std::ofstream(path, std::ios::in);
    file.seekp(static_cast<std::streamoff>(std::min(*offset, size())));
  }

  void write(const std::string& text) {
    const os::BlockedSignals blocked;
    if (!(file << text << std::flush))
      throw Error(ErrorCode::bad_file,
                  fmt::format("cannot write {}: {}", name, std::generic_category().message(errno)));
  }
};

LogFile::LogFile(const std::filesystem::path& path, std::string name)
    : stream_(std::make_shared<Stream>(Stream{path, std::move(name)})) {}

void LogFile::open(const Communicator& world) {
  if (world.rank() == 0 && !stream_->file.is_open()) {
    size = stream_->size();
    stream_->open(heals(world) ? std::optional(size) : std::nullopt);
    stream_->write("");
  }
  if (!heals(world) || is_alone(world)) return;
  size = broadcast_state(world, size).as<std::uintmax_t>();
}

void LogFile::append(const Communicator& world, std::string line) {
  const std::uintmax_t offset = std::exchange(size, size + line.size());
  do_on_rank_zero(world, [stream = stream_, offset, line = std::move(line)] {
    if (!stream->file.is_open()) stream->open(offset);
    stream->write(line);
  });
}

}  // namespace lockstep::detail
