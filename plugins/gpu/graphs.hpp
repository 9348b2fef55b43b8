// Launches a run of kernels that comes again and again as one graph.
//
// A graph is kept for each sequence of kernels, and built when that comes for the second time. Each
// run is compared with the last, and only the nodes whose arguments differ are changed.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "errors.hpp"

namespace lockstep::gpu {

using NativeStream = GPU(Stream_t);

inline constexpr int kThreads = 256;  // In every block.

inline constexpr lks_option kGraphsOption{sizeof(lks_option), LKS_OPTION_FLAG, "graphs",
                                          vendor::kGraphsByDefault,
                                          "Launch a step that repeats as one graph"};

// A kernel with its arguments. Each starts at a word.
struct Launch {
  using Addresses = std::array<void*, 16>;

  const void* kernel;
  Status (*enqueue)(unsigned blocks, NativeStream stream, void* const* arguments);
  unsigned blocks;
  std::size_t count = 0;
  std::array<std::uint8_t, std::tuple_size_v<Addresses>> starts{};
  std::array<std::uint64_t, 24> words{};

  [[nodiscard]] Addresses addresses();
  void run(NativeStream stream);

  bool operator==(const Launch&) const = default;
};

// Of one stream. The device is current during all its calls, and idle when it is destroyed.
class Graphs {
 public:
  explicit Graphs(NativeStream stream);
  Graphs(const Graphs&) = delete;
  Graphs& operator=(const Graphs&) = delete;
  ~Graphs();

  void launch(std::vector<Launch>& launches);

 private:
  class Graph;

  void retire(std::unique_ptr<Graph> graph);

  NativeStream stream_;
  std::map<std::vector<const void*>, std::unique_ptr<Graph>> by_kernels_;  // Null if seen once.
  std::deque<std::unique_ptr<Graph>> retired_;  // They may still be running.
};

}  // namespace lockstep::gpu
