// Keeps a process on one NUMA node.
#pragma once

#include <sched.h>

#include <array>
#include <optional>

namespace lockstep::cli {

class Binding {
 public:
  // The node's processors that this process may use, and its memory. Throws if there is no such
  // node.
  explicit Binding(int node);

  [[nodiscard]] int node() const { return node_; }

  // Binds the calling process. Both return 0 or an errno, and are safe after a fork.
  [[nodiscard]] int bind_processors() const noexcept;
  [[nodiscard]] int bind_memory() const noexcept;

 private:
  int node_;
  std::array<cpu_set_t, 8> processors_{};
};

}  // namespace lockstep::cli
