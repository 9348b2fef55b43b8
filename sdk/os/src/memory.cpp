#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

#include <lockstep/os/memory.hpp>

#include "control_groups.hpp"

namespace lockstep::os {
namespace {

// From lines that start with a name and a number.
std::optional<std::uint64_t> number_named(const std::filesystem::path& file,
                                          std::string_view name) {
  std::ifstream lines(file);
  std::string word;
  for (std::uint64_t number = 0; lines >> word >> number; lines.ignore(100, '\n')) {
    if (word == name) return number;
  }
  return std::nullopt;
}

}  // namespace

std::uint64_t available_memory(const std::filesystem::path& root) {
  const auto kibibytes = number_named(root / "proc/meminfo", "MemAvailable:");
  std::uint64_t least = kibibytes ? *kibibytes << 10U : std::numeric_limits<std::uint64_t>::max();
  for (const auto& [folder, version2] : control_groups(root, "memory")) {
    std::uint64_t limit = 0;
    if (!(std::ifstream(folder / (version2 ? "memory.max" : "memory.limit_in_bytes")) >> limit))
      continue;
    const std::filesystem::path counts = folder / "memory.stat";
    const std::uint64_t used = number_named(counts, version2 ? "anon" : "total_rss").value_or(0) +
                               number_named(counts, version2 ? "shmem" : "total_shmem").value_or(0);
    least = std::min(least, limit - std::min(limit, used));
  }
  return least;
}

}  // namespace lockstep::os
