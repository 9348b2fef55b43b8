// Which launcher has started this process, and the variables in which it says where that stands.
#pragma once

#include <array>
#include <csignal>
#include <cstdint>

namespace lockstep::os {

// The signals by which a user or a scheduler ends a job.
inline constexpr std::array kEndingSignals{SIGINT, SIGTERM, SIGHUP, SIGQUIT};

// The first of these whose variables are there counts.
enum class Launcher : std::uint8_t { lockstep, torchrun, open_mpi, mpich, slurm, none };
[[nodiscard]] Launcher read_launcher();

struct PlacementVariables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;  // Empty if the launcher has none.
};

// Not for `none`.
[[nodiscard]] PlacementVariables variables_of(Launcher launcher);

// For a launcher that has no variable for it: the ranks on this host, or else `otherwise`.
[[nodiscard]] int local_size_under(Launcher launcher, int otherwise);

}  // namespace lockstep::os
