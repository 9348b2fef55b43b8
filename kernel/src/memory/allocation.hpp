// A block of memory with its dependency state.
//
// Protocol of its life. Instructions hold no handle, since counting those would pass a cache line
// between the submitter and a worker twice for each use. Instead the submitter counts uses in
// `submitted`, and each finished use takes 1 from `balance`, which starts at kHandleWeight. When
// the last handle goes, it takes kHandleWeight - submitted. Whoever reaches zero frees the block.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include <lockstep/plugin/abi.h>
#include <lockstep/runtime.hpp>

#include "errors/failure.hpp"
#include "plugins/device.hpp"

namespace lockstep::detail {

class MemoryPool;

// An instruction's number, which rises with submission, above its slot in the window. Never 0.
using NodeId = std::uint64_t;

// For each stream, how many of its instructions must have completed.
using Tickets = std::array<std::uint64_t, kStreamCount>;

enum class MemoryKind : std::uint8_t { device, staging, wrapped };

struct Block {
  lks_memory* memory = nullptr;  // Null for staging memory, and where the size is 0.
  std::byte* host = nullptr;     // Null where the host cannot address it.
  std::size_t capacity = 0;
};

struct Allocation {
  static constexpr std::uint64_t kHandleWeight = std::uint64_t{1} << 62U;

  // Fixed. The runtime keeps the device open for as long as the block exists.
  const Runtime runtime;
  MemoryPool& pool;
  const MemoryKind kind;
  const std::size_t size;
  Block block{};
  const void* wrapped_address = nullptr;
  std::function<void()> deleter{};

  // The submitters' side, guarded by the window's lock. The nodes may have finished.
  NodeId writer = 0;
  std::vector<NodeId> readers{};  // Since that writer.
  std::uint64_t submitted = 0;

  std::array<std::byte, 64> padding{};  // Keeps the two sides on different cache lines.

  // The executors' side. Dependencies order all access but to balance.
  FailureMarks marks{};
  Tickets written{};  // On an asynchronous device: the last writer, and the readers since.
  Tickets read{};
  std::atomic<std::uint64_t> balance{kHandleWeight};  // A cache line away from the marks.
};

// Ends one use of an allocation, and frees it if that was the last and no handle is left.
void end_use(Allocation& allocation) noexcept;

}  // namespace lockstep::detail
