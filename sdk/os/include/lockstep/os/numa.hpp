// NUMA nodes: which one a device is on, and how a thread is kept on one.
#pragma once

#include <sched.h>

#include <array>
#include <filesystem>
#include <optional>
#include <string>

namespace lockstep::os {

// Where the host's sys and dev folders are: LOCKSTEP_HOST_ROOT, or /.
[[nodiscard]] std::filesystem::path host_root();

// Nothing if Linux knows of none, or the address is empty.
[[nodiscard]] std::optional<int> numa_node_at(const std::string& pci_address);

class NumaBinding {
 public:
  // The node's processors that this process may use, and its memory. Throws std::invalid_argument
  // if there is no such node.
  explicit NumaBinding(int node);

  [[nodiscard]] int node() const { return node_; }

  // Binds the calling thread, and what it starts. Both return 0 or an errno, and allocate nothing,
  // so they are safe after a fork.
  [[nodiscard]] int bind_processors() const noexcept;
  [[nodiscard]] int bind_memory() const noexcept;

 private:
  int node_;
  std::array<cpu_set_t, 8> processors_{};
};

}  // namespace lockstep::os
