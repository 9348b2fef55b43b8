// Sees to it that no process outlives the job, whichever is killed.
//
// The launcher is two processes. The one that the user knows only passes signals on to the other,
// the supervisor, which has a session of its own and so survives a signal to the user's whole
// group. Each adopts the orphans below it, and kills them if the other dies.
#pragma once

#include <functional>
#include <future>
#include <vector>

#include "run/signals.hpp"

namespace lockstep::cli {

// Runs `supervise` in the second process, and returns its status. No other thread may have started.
[[nodiscard]] int run_guarded(const std::function<int(Signals&)>& supervise, bool resizes);

// Waits for something that may take long, while no rank runs. After the patience, a signal to stop
// ends the supervisor and all below it.
void await_unless_stopped(const std::shared_future<void>& done, std::chrono::milliseconds patience);

// A number stays a child's own until its parent reaps it, so these are safe to signal.
[[nodiscard]] std::vector<pid_t> children();

// Kills and reaps every child of this process, and so in turn every descendant.
void end_descendants();

// Reaps those that have ended, but for the ones named.
void reap_orphans(const std::function<bool(pid_t)>& is_kept);

}  // namespace lockstep::cli
