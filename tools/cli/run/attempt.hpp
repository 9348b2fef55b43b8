// Starts the ranks of a job once, and ends them together.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "run/binding.hpp"
#include "run/options.hpp"
#include "run/signals.hpp"

namespace lockstep::cli {

struct RankPlace {
  std::optional<int> device;  // If the launcher has to choose it.
  std::optional<Binding> binding;
};

struct AttemptResult {
  int status = 0;
  bool was_told_to_stop = false;  // By a signal to the launcher.
  std::string backend;  // That the ranks have joined with, if they have and it is not cpu.
};

// Nothing of it is left when this returns, and it has said which rank failed first.
[[nodiscard]] AttemptResult run_attempt(const RunOptions& options,
                                        const std::vector<RankPlace>& places, int number,
                                        Signals& signals);

}  // namespace lockstep::cli
