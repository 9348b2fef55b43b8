// Sees to it that no process outlives the job, whichever is killed.
//
// The launcher is two processes. The one that the user knows only passes signals on to the other,
// the supervisor, which has a session of its own and so survives a signal to the user's whole
// group. Each adopts the orphans below it, and kills them if the other dies.
#pragma once

#include <functional>

#include "run/signals.hpp"

namespace lockstep::cli {

// Runs `supervise` in the second process, and returns its status. No other thread may have started.
[[nodiscard]] int run_guarded(const std::function<int(Signals&)>& supervise);

// Kills and reaps every child of this process, and so in turn every descendant.
void end_descendants();

// Reaps those that have ended, but for the ones named.
void reap_orphans(const std::function<bool(pid_t)>& is_kept);

}  // namespace lockstep::cli
