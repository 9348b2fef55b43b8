// How much of the host's processors this process may use.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace lockstep::os {

// The most threads that oneTBB gives a process on any host, less one.
inline constexpr int kMostThreads = 255;

// The numbers of the processors that this process may run on.
[[nodiscard]] std::vector<int> allowed_processors();

struct ProcessorBudget {
  int allowed = 1;              // By the affinity mask.
  std::optional<double> quota;  // By the control group, in processors.

  [[nodiscard]] static ProcessorBudget of_this_process();

  // The default for `threads`. The mask is shared by `sharing` ranks, the quota by all local ones.
  [[nodiscard]] int threads(int sharing, int local_ranks) const;
};

// The tightest quota of the process's control group and its ancestors, in version 1 or 2.
[[nodiscard]] std::optional<double> read_quota(const std::filesystem::path& root);

}  // namespace lockstep::os
