// The launcher of any host but host 0. It decides nothing, and so never starts a job of its own.
#pragma once

#include "run/options.hpp"
#include "run/signals.hpp"

namespace lockstep::cli {

// Returns the job's status, or 1 if host 0 is lost.
[[nodiscard]] int follow(const RunOptions& options, Signals& signals);

}  // namespace lockstep::cli
