#include "run/binding.hpp"

#include <fmt/format.h>
#include <hwloc.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>

#include <lockstep/detail/backend.hpp>

namespace lockstep::cli {
namespace {

constexpr int kMostNodes = 1024;

hwloc_topology_t topology() {
  static const auto kTopology = [] {
    hwloc_topology_t loaded = nullptr;
    // With the nodes that a container forbids too, so that binding to one is a warning.
    if (hwloc_topology_init(&loaded) != 0 ||
        hwloc_topology_set_flags(loaded, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED) != 0 ||
        hwloc_topology_load(loaded) != 0)
      throw Error(ErrorCode::failed, "cannot read the host's topology");
    return std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>(
        loaded, hwloc_topology_destroy);
  }();
  return kTopology.get();
}

}  // namespace

Binding::Binding(int node) : node_(node) {
  const hwloc_obj* found =
      node < kMostNodes ? hwloc_get_numanode_obj_by_os_index(topology(), node) : nullptr;
  if (found == nullptr) {
    std::array<char, 256> nodes{};
    hwloc_bitmap_list_snprintf(nodes.data(), nodes.size(),
                               hwloc_topology_get_topology_nodeset(topology()));
    throw Error(ErrorCode::invalid_setting,
                fmt::format("there is no NUMA node {}. This host has: {}", node, nodes.data()));
  }
  for (const int processor : detail::allowed_processors()) {
    if (hwloc_bitmap_isset(found->cpuset, processor) != 0)
      CPU_SET_S(processor, sizeof(processors_), processors_.data());
  }
}

// hwloc's own calls allocate, which the child of a process with threads must not.
int Binding::bind_processors() const noexcept {
  return sched_setaffinity(0, sizeof(processors_), processors_.data()) == 0 ? 0 : errno;
}

int Binding::bind_memory() const noexcept {
  std::array<std::uint64_t, kMostNodes / 64> nodes{};
  nodes[node_ / 64] = std::uint64_t{1} << (node_ % 64);
  return syscall(SYS_set_mempolicy, MPOL_BIND, nodes.data(), kMostNodes + 1) == 0 ? 0 : errno;
}

}  // namespace lockstep::cli
