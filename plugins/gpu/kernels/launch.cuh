// Launching a kernel, and the loops with which one covers any size from a bounded grid.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/operations.hpp"
#include "vendor.cuh"

namespace lockstep::gpu {

inline constexpr int kThreads = 256;  // In every block.

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

__device__ inline int thread_in_block() { return static_cast<int>(threadIdx.x); }

// Calls body(tile) on all threads of some block, for each tile below count.
template <class Body>
__device__ void for_each_tile(int64_t count, const Body& body) {
  for (int64_t tile = blockIdx.x; tile < count; tile += gridDim.x) body(tile);
}

// Calls body(i) for each i below count. Neighbouring threads get neighbouring indices.
template <class Body>
__device__ void for_each_index(int64_t count, const Body& body) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + thread_in_block(); i < count; i += stride)
    body(i);
}

// Whether indices[place] is below the bound. If not, and if `reports`, the first such index is
// recorded: each looks back only as far as the one before it, so exactly one reaches the start.
__device__ inline bool is_in_range(const int64_t* indices, int64_t place, int64_t bound,
                                   bool reports, OutOfRange* record) {
  const auto fits = [&](int64_t i) { return indices[i] >= 0 && indices[i] < bound; };
  if (fits(place)) return true;
  if (!reports) return false;
  int64_t earlier = place - 1;
  while (earlier >= 0 && fits(earlier)) --earlier;
  if (earlier < 0) *record = {place, indices[place]};
  return false;
}

template <auto Kernel, class Signature = decltype(Kernel)>
struct Launcher;

template <auto Kernel, class... Parameters>
struct Launcher<Kernel, void (*)(Parameters...)> {
  // Every kernel that can be launched is thereby listed for loading.
  static inline const bool kListed =
      (kernels().push_back(reinterpret_cast<const void*>(Kernel)), true);

  static void launch(Stream& stream, int64_t tiles, Parameters... parameters) {
    constexpr int64_t kMostBlocks = 32'768;
    if (tiles == 0 || !kListed) return;
    const Scope scope(stream.context());
    check(vendor::launch<Kernel>(static_cast<unsigned>(std::min(tiles, kMostBlocks)), kThreads,
                                 stream.handle(), parameters...),
          "cannot launch a kernel");
  }
};

// For a kernel that uses for_each_tile, and for one that uses for_each_index.
template <auto Kernel, class... Arguments>
void launch_tiles(Stream& stream, int64_t tiles, const Arguments&... arguments) {
  Launcher<Kernel>::launch(stream, tiles, arguments...);
}

template <auto Kernel, class... Arguments>
void launch(Stream& stream, int64_t count, const Arguments&... arguments) {
  Launcher<Kernel>::launch(stream, divide_up(count, kThreads), arguments...);
}

}  // namespace lockstep::gpu
