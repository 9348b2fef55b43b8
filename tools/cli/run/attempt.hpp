// Starts the ranks of a job once, on all its hosts, and ends them together.
#pragma once

#include <map>
#include <string>

#include "run/hosts.hpp"
#include "run/rank.hpp"

namespace lockstep::cli {

struct AttemptResult {
  int status = 0;
  bool was_told_to_stop = false;  // By a signal to a launcher.
  bool has_lost_ranks = false;    // With their host, or in a way that healing was meant for.
  std::vector<Rank> faulty{};     // Those that have blamed their own hardware.
  std::string faults{};           // A line for each that the job has not got over.
  std::string backend{};  // That the ranks have joined with, if they have and it is not cpu.
};

// `counts` has each host's number of ranks. Nothing of the attempt is left when this returns, and
// it has said which rank failed first.
[[nodiscard]] AttemptResult run_attempt(const RunOptions& options, Hosts& hosts,
                                        const std::map<int, int>& counts, int number);

}  // namespace lockstep::cli
