#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <vector>

#include <lockstep/os/processors.hpp>

#include "control_groups.hpp"

namespace lockstep::os {
namespace {

namespace fs = std::filesystem;

// No limit is "max" in version 2, which does not read as a number, and -1 in version 1.
std::optional<double> quota_of_group(const fs::path& group, bool version2) {
  double quota = 0;
  double period = 0;
  if (version2) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::vector<int> allowed_processors() {
  std::vector<cpu_set_t> mask(8);  // Room for 8192 processors, the most that Linux supports.
  const std::size_t bytes = mask.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, mask.data()) != 0) return {0};
  std::vector<int> allowed;
  for (std::size_t processor = 0; processor < bytes * 8; ++processor) {
    if (CPU_ISSET_S(processor, bytes, mask.data())) allowed.push_back(static_cast<int>(processor));
  }
  return allowed;
}

std::optional<double> read_quota(const fs::path& root) {
  std::optional<double> tightest;
  for (const auto& [folder, version2] : control_groups(root, "cpu")) {
    const auto quota = quota_of_group(folder, version2);
    if (quota && (!tightest || *quota < *tightest)) tightest = quota;
  }
  return tightest;
}

ProcessorBudget ProcessorBudget::of_this_process() {
  return {static_cast<int>(allowed_processors().size()), read_quota("/")};
}

int ProcessorBudget::threads(int sharing, int local_ranks) const {
  int share = allowed / sharing;
  if (quota) share = std::min(share, static_cast<int>(std::ceil(*quota)) / local_ranks);
  return std::clamp(share, 1, kMostThreads);
}

}  // namespace lockstep::os
