// This host's devices, as a job uses them from attempt to attempt.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include <lockstep/os/numa.hpp>

#include "health/examination.hpp"
#include "run/options.hpp"

namespace lockstep::cli {

struct RankPlace {
  std::optional<int> device;  // If the launcher has to choose it.
  std::optional<os::NumaBinding> binding;
  std::string accelerator;  // Its identity, or empty.
};

class Hardware {
 public:
  explicit Hardware(const RunOptions& options) : options_(options) {}

  // Before an attempt. There may be too few.
  [[nodiscard]] const std::vector<RankPlace>& place_ranks();

  // After a failure. `backend` is what the ranks have joined with, if that is known.
  [[nodiscard]] Findings examine(const std::string& backend);

  // After a failure in which that rank has blamed its own hardware.
  void lose_device_of(int local_rank);

  [[nodiscard]] bool has_lost_device() const { return !lost_.empty(); }

 private:
  const RunOptions& options_;
  Baseline baseline_;
  std::vector<RankPlace> places_;
  std::set<std::string> used_;  // The identities of this attempt's devices.
  std::set<std::string> lost_;
};

}  // namespace lockstep::cli
