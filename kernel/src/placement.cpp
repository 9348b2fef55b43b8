// Reads a process's place in its job from the variables of whichever launcher has started it.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>

#include "config.hpp"

namespace lockstep::detail {
namespace {

constexpr int kMostRanks = 1 << 20;

struct Names {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

// By Launcher.
constexpr std::array<Names, 5> kNames{{
    {"LOCKSTEP_RANK", "LOCKSTEP_WORLD_SIZE", "LOCKSTEP_LOCAL_RANK", "LOCKSTEP_LOCAL_WORLD_SIZE"},
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""},
}};

bool is_set(const char* name) { return !variable(name).empty(); }

int read(const char* key, const char* name, int lowest, int highest, int otherwise) {
  const Value value{key, variable(name), name};
  return value.text.empty() ? otherwise : static_cast<int>(value.integer(lowest, highest));
}

// A batch script has no step's variables. The shells of salloc and of srun --pty have, but what is
// typed there runs on one task alone.
bool is_in_slurm_step() {
  constexpr unsigned long kFirstSpecialStep = 0xfffffff0;
  return is_set("SLURM_PROCID") && is_set("SLURM_STEP_NUM_TASKS") && !is_set("SLURM_PTY_PORT") &&
         std::strtoul(variable("SLURM_STEP_ID").c_str(), nullptr, 10) < kFirstSpecialStep;
}

// From a list such as 8(x3),4.
int slurm_tasks_here(int otherwise) {
  int node = read("node", "SLURM_NODEID", 0, kMostRanks, 0);
  std::istringstream list(variable("SLURM_STEP_TASKS_PER_NODE"));
  for (int tasks = 0; list >> tasks; list.ignore()) {
    int nodes = 1;
    if (list.peek() == '(') (list.ignore(2) >> nodes).ignore();
    if (node < nodes) return tasks;
    node -= nodes;
  }
  return otherwise;
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return trimmed(value != nullptr ? value : "");
}

Launcher read_launcher() {
  if (is_set("LOCKSTEP_WORLD_SIZE") || is_set("LOCKSTEP_RANK")) return Launcher::lockstep;
  if (is_set("RANK") && is_set("WORLD_SIZE") && is_set("MASTER_ADDR")) return Launcher::torchrun;
  if (is_set("OMPI_COMM_WORLD_SIZE")) return Launcher::open_mpi;
  // Slurm may set the first too.
  if (is_set("PMI_SIZE") && is_set("MPI_LOCALRANKID")) return Launcher::mpich;
  return is_in_slurm_step() ? Launcher::slurm : Launcher::none;
}

Placement read_placement() {
  const Launcher launcher = read_launcher();
  if (launcher == Launcher::none) return {};
  const Names& names = kNames.at(static_cast<std::size_t>(launcher));
  Placement place;
  place.world_size = read("world_size", names.size, 1, kMostRanks, 1);
  if (place.world_size == 1 && is_set(names.size)) return place;
  if (place.world_size > 1 && !is_set(names.rank)) {
    throw Error(ErrorCode::invalid_setting,
                fmt::format("{} is set but {} is not. Start the job with `lockstep run`.",
                            names.size, names.rank));
  }
  place.rank = read("rank", names.rank, 0, place.world_size - 1, 0);
  place.local_size =
      launcher == Launcher::slurm
          ? std::clamp(slurm_tasks_here(place.world_size), 1, place.world_size)
          : read("local_world_size", names.local_size, 1, place.world_size, place.world_size);
  place.local_rank =
      read("local_rank", names.local_rank, 0, place.local_size - 1, place.rank % place.local_size);
  return place;
}

}  // namespace lockstep::detail
