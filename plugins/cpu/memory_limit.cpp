#include "memory_limit.hpp"

#include <sys/sysinfo.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>

#include <lockstep/plugin/error.hpp>

namespace lockstep::cpu {

std::uint64_t memory_limit() {
  namespace fs = std::filesystem;
  struct sysinfo system{};
  if (sysinfo(&system) != 0) throw plugin::Error(LKS_FAILED, "cannot read the size of the memory");
  std::uint64_t limit = std::uint64_t{system.totalram} * system.mem_unit;

  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version2 = line.starts_with("0::");
    if (!version2 && line.find(":memory:") == std::string::npos) continue;
    const fs::path mount = version2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    for (fs::path group = line.substr(line.find('/') + 1);; group = group.parent_path()) {
      std::ifstream file(mount / group / (version2 ? "memory.max" : "memory.limit_in_bytes"));
      if (std::uint64_t bytes = 0; file >> bytes) limit = std::min(limit, bytes);
      if (!group.has_relative_path()) break;
    }
  }
  return limit + std::uint64_t{system.totalswap} * system.mem_unit;
}

}  // namespace lockstep::cpu
