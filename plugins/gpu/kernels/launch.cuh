// Launching a kernel, and the loops with which one covers any size from a bounded grid.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/operations.hpp"
#include "vendor.cuh"

// Keeps a loop's arrays in registers.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define LOCKSTEP_UNROLL _Pragma("unroll")
#else
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 8")
#endif

namespace lockstep::gpu {

using plugin::canonical;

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

  static constexpr std::size_t words_of(std::size_t bytes) { return (bytes + 7) / 8; }

  template <std::size_t... Index>
  static Status unpack(unsigned blocks, NativeStream stream, void* const* arguments,
                       std::index_sequence<Index...> /*all*/) {
    return vendor::launch<Kernel>(blocks, kThreads, stream,
                                  *static_cast<const Parameters*>(arguments[Index])...);
  }

  static Status enqueue(unsigned blocks, NativeStream stream, void* const* arguments) {
    return unpack(blocks, stream, arguments, std::index_sequence_for<Parameters...>{});
  }

  // Launches are compared by their bytes, so a struct among the parameters should have no padding.
  static void launch(Stream& stream, int64_t tiles, Parameters... parameters) {
    constexpr int64_t kMostBlocks = 32'768;
    if (tiles == 0 || !kListed) return;
    Launch packed{reinterpret_cast<const void*>(Kernel), enqueue,
                  static_cast<unsigned>(std::min(tiles, kMostBlocks))};
    static_assert((words_of(sizeof(Parameters)) + ...) <= sizeof(packed.words) / 8 &&
                  sizeof...(Parameters) <= sizeof(packed.starts));
    std::size_t next = 0;
    const auto add = [&](const void* parameter, std::size_t bytes) {
      std::memcpy(&packed.words[next], parameter, bytes);
      packed.starts[packed.count++] =
          static_cast<std::uint8_t>(std::exchange(next, next + words_of(bytes)));
    };
    (add(static_cast<const void*>(&parameters), sizeof(Parameters)), ...);
    stream.launch(packed);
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
