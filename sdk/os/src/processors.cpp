#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>
#include <vector>

#include <lockstep/os/processors.hpp>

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
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    const bool version2 = controllers.empty();
    if (!version2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const fs::path mount = root / "sys/fs/cgroup" / (version2 ? "" : "cpu");
    // In a container the group's own folder is often the mount itself, which this reaches too.
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      const auto quota = quota_of_group(mount / group, version2);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (group.empty()) break;
    }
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
