// What an Env can be told, and what it ends up using. docs/settings.md has the reference.
//
// Thread safety: as for std::vector. Threads may share const calls; a change needs the object
// alone.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace lockstep {

enum class LogLevel : std::uint8_t { error, warning, info, debug };

// What carries collectives between processes: by default shared memory within a host, and Gloo
// between hosts.
enum class Transport : std::uint8_t { automatic, shm, gloo };

// Settings given in code. One that is left out comes from its LOCKSTEP_ variable, a config file, or
// its default.
struct Options {
  std::optional<std::string> backend{};
  std::optional<int> device{};
  std::optional<std::string> plugin_path{};  // Folders, separated by colons.
  std::optional<int> threads{};
  std::optional<std::uint64_t> seed{};
  std::optional<double> timeout{};  // Seconds.
  std::optional<LogLevel> log_level{};
  std::optional<Transport> transport{};
  std::optional<std::string> address{};  // HOST:PORT, where rank 0 awaits other hosts' ranks.
  std::optional<std::string> interface{};
  std::optional<std::string> trace{};                   // A file, or empty for none.
  std::map<std::string, std::string> plugin_options{};  // By "NAME.option".

  // Submitting waits while this much memory is held for pending instructions alone.
  std::size_t window_bytes = std::size_t{256} << 20U;

  std::optional<std::string> record{};  // A file, or empty for none.
  std::optional<std::int64_t> audit{};  // Every so many steps, or 0 for never.
};

// A process's place in its job, as its launcher gave it.
struct Placement {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;  // Among the ranks of this host.
  int local_size = 1;
};

struct Settings {
  std::string backend;
  int device = 0;
  std::uint64_t seed = 0;
  std::chrono::duration<double> timeout{};
  LogLevel log_level = LogLevel::info;
  Transport transport = Transport::automatic;
  std::string address;  // Empty, like the next, unless it is set.
  std::string interface;
  Placement placement;
  std::string record{};  // Empty unless it is set.
  std::int64_t audit = 0;
};

}  // namespace lockstep
