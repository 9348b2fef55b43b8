#include <fmt/format.h>
#include <fmt/ranges.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <ranges>
#include <set>
#include <stdexcept>

#include <lockstep/os/numa.hpp>
#include <lockstep/os/processors.hpp>
#include <lockstep/os/text.hpp>

namespace lockstep::os {
namespace {

namespace fs = std::filesystem;

constexpr int kMostNodes = 1024;

// Of a file such as 0-3,8.
std::set<int> numbers_in(const fs::path& list) {
  std::set<int> numbers;
  std::ifstream file(list);
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    while (first <= last) numbers.insert(first++);
  }
  return numbers;
}

std::map<int, std::set<int>> processors_by_node() {
  std::map<int, std::set<int>> nodes;
  for (const fs::path& root : {host_root(), fs::path("/")}) {
    std::error_code ignored;
    for (const fs::path& path : fs::directory_iterator(root / "sys/devices/system/node", ignored)) {
      const std::string name = path.filename();
      const auto node = name.starts_with("node") ? parse<int>(name.substr(4)) : std::nullopt;
      if (node && *node >= 0 && *node < kMostNodes) nodes[*node] = numbers_in(path / "cpulist");
    }
    if (!nodes.empty()) return nodes;
  }
  const std::vector<int> all = allowed_processors();  // Linux was built without NUMA.
  return {{0, {all.begin(), all.end()}}};
}

}  // namespace

fs::path host_root() {
  const char* given = std::getenv("LOCKSTEP_HOST_ROOT");
  return given != nullptr && *given != '\0' ? given : "/";
}

std::optional<int> numa_node_at(const std::string& pci_address) {
  int node = -1;
  const bool is_read =
      !pci_address.empty() &&
      std::ifstream(host_root() / "sys/bus/pci/devices" / lower_case(pci_address) / "numa_node") >>
          node;
  return is_read && node >= 0 ? std::optional(node) : std::nullopt;
}

NumaBinding::NumaBinding(int node) : node_(node) {
  const auto nodes = processors_by_node();
  const auto found = nodes.find(node);
  if (found == nodes.end())
    throw std::invalid_argument(fmt::format("there is no NUMA node {}. This host has: {}", node,
                                            fmt::join(std::views::keys(nodes), ", ")));
  for (const int processor : allowed_processors()) {
    if (found->second.contains(processor))
      CPU_SET_S(processor, sizeof(processors_), processors_.data());
  }
}

int NumaBinding::bind_processors() const noexcept {
  return sched_setaffinity(0, sizeof(processors_), processors_.data()) == 0 ? 0 : errno;
}

int NumaBinding::bind_memory() const noexcept {
  std::array<std::uint64_t, kMostNodes / 64> nodes{};
  nodes[node_ / 64] = std::uint64_t{1} << (node_ % 64);
  return syscall(SYS_set_mempolicy, MPOL_BIND, nodes.data(), kMostNodes + 1) == 0 ? 0 : errno;
}

}  // namespace lockstep::os
