// `lockstep run`: starts the ranks of a job on this host, and ends them together.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace lockstep::cli {

struct RunOptions {
  int ranks = 1;
  std::chrono::duration<double> grace{30};
  std::vector<std::string> command;
};

// Returns 0, or the status of the rank that failed first. Must be called on the main thread, before
// any other has started.
[[nodiscard]] int run(const RunOptions& options);

}  // namespace lockstep::cli
