// `lockstep run`: gathers a job's hosts, and restarts it after a hardware fault.
#pragma once

#include "run/options.hpp"

namespace lockstep::cli {

// Returns 0, or the status of the rank that failed first. No other thread may have started.
[[nodiscard]] int run(const RunOptions& options);

}  // namespace lockstep::cli
