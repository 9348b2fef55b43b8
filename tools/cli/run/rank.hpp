// A rank of an attempt, as the launcher of host 0 knows it.
#pragma once

#include <optional>

#include "run/rank_process.hpp"

namespace lockstep::cli {

struct Rank {
  int host;
  int local;  // A replacement gets that of the rank that it replaces, and with it its device.
  pid_t process = 0;
  std::optional<Ending> ending{};
};

}  // namespace lockstep::cli
