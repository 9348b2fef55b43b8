// Gives out a device's memory, and caches what comes back by size class.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include <lockstep/os/backoff.hpp>
#include <lockstep/os/doorbell.hpp>
#include <lockstep/os/serial_queue.hpp>

#include "memory/allocation.hpp"
#include "plugins/device.hpp"

namespace lockstep::detail {

// Thread-safe. A block comes back only when all its instructions have completed, on whichever
// stream they ran, so any stream may use it next.
class MemoryPool {
 public:
  // `waiters` is rung whenever memory comes back.
  MemoryPool(Device& device, os::Doorbell& waiters) : device_(device), waiters_(waiters) {}
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool() { trim(); }

  // Both throw if they cannot. Neither waits for an instruction.
  [[nodiscard]] std::shared_ptr<Allocation> allocate(const Runtime& runtime, MemoryKind kind,
                                                     std::size_t bytes);
  [[nodiscard]] std::shared_ptr<Allocation> wrap(const Runtime& runtime, void* address,
                                                 std::size_t bytes, std::function<void()> deleter);

  // Whether the range overlaps a wrap that has no handle left, but is still in use.
  [[nodiscard]] bool is_being_unwrapped(const void* address, std::size_t bytes);

  // The memory that has no handle left, and that only pending instructions keep.
  [[nodiscard]] std::size_t held_bytes() const noexcept { return held_bytes_; }

  // Frees an allocation whose balance has reached zero. This may destroy the pool.
  static void free(Allocation* allocation, bool was_held) noexcept;

  void await_deleters() const {
    if (!device_.abandoned()) deleters_.wait();
  }

  // Frees the cached blocks.
  void trim() noexcept;

 private:
  struct Extent {
    std::size_t bytes;
    std::optional<std::weak_ptr<Allocation>> wrap;  // Empty for the pool's own blocks.
  };
  using Extents = std::map<std::uintptr_t, Extent>;

  [[nodiscard]] std::shared_ptr<Allocation> make_handle(const Runtime& runtime, MemoryKind kind,
                                                        std::size_t bytes);
  [[nodiscard]] Block take_block(MemoryKind kind, std::size_t capacity);
  [[nodiscard]] Block request_block(MemoryKind kind, std::size_t capacity);
  void take_back(Allocation& allocation) noexcept;
  [[nodiscard]] const Extent* overlap(const void* address, std::size_t bytes) const;

  Device& device_;
  os::Doorbell& waiters_;
  std::atomic<std::size_t> held_bytes_{0};
  os::SerialQueue deleters_;  // Of wrapped memory.

  os::SpinLock mutex_;  // Guards the rest.
  std::array<std::unordered_map<std::size_t, std::vector<Block>>, 2>
      cache_;        // By kind and capacity.
  Extents extents_;  // Every address range that is known, to refuse a second wrap.
  std::size_t cached_bytes_ = 0;
  std::size_t used_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

}  // namespace lockstep::detail
