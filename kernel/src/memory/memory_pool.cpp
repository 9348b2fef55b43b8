#include "memory/memory_pool.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "errors/forking.hpp"
#include "errors/inside_instruction.hpp"

namespace lockstep::detail {
namespace {

constexpr std::size_t kSmallestBlock = 256;
constexpr std::size_t kLargestBlock = std::size_t{1} << 60U;

// The cache may always hold this much. Beyond it, it holds no more than was ever in use at once.
constexpr std::size_t kCacheFloor = std::size_t{64} << 20U;

// Four classes for each power of two, so that at most a fifth of a block is wasted.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::max(std::bit_floor(bytes) / 4, kSmallestBlock);
  return (bytes + step - 1) / step * step;
}

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

std::byte* host_address(const Device& device, lks_memory* memory) {
  if (!device.host_addressable()) return nullptr;
  return static_cast<std::byte*>(device.backend().memory_address(device.handle(), memory));
}

}  // namespace

void end_use(Allocation& allocation) noexcept {
  if (allocation.balance.fetch_sub(1, std::memory_order_acq_rel) == 1)
    MemoryPool::free(&allocation, true);
}

std::shared_ptr<Allocation> MemoryPool::make_handle(const Runtime& runtime, MemoryKind kind,
                                                    std::size_t bytes) {
  const auto drop_handle = [](Allocation* allocation) {
    const std::uint64_t weight = Allocation::kHandleWeight - allocation->submitted;
    if (allocation->balance.load(std::memory_order_acquire) == weight)
      return free(allocation, false);
    allocation->pool.held_bytes_ += allocation->block.capacity;
    if (allocation->balance.fetch_sub(weight, std::memory_order_acq_rel) == weight)
      free(allocation, true);
  };
  check_not_forked();
  return {new Allocation{.runtime = runtime, .pool = *this, .kind = kind, .size = bytes},
          drop_handle};
}

std::shared_ptr<Allocation> MemoryPool::allocate(const Runtime& runtime, MemoryKind kind,
                                                 std::size_t bytes) {
  const std::size_t largest =
      kind == MemoryKind::device
          ? std::min<std::size_t>(device_.info().largest_allocation, kLargestBlock)
          : kLargestBlock;
  if (bytes > largest) {
    throw Error(ErrorCode::out_of_memory,
                fmt::format("cannot allocate {} bytes: the largest allocation on {} is {} bytes",
                            bytes, device_.info().name, largest));
  }
  auto allocation = make_handle(runtime, kind, bytes);
  if (bytes > 0) allocation->block = take_block(kind, std::min(size_class(bytes), largest));
  return allocation;
}

Block MemoryPool::take_block(MemoryKind kind, std::size_t capacity) {
  std::unique_lock lock(mutex_);
  auto& blocks = cache_[static_cast<std::size_t>(kind)][capacity];
  Block block;
  if (blocks.empty()) {
    const bool too_much = cached_bytes_ > std::max(kCacheFloor, peak_bytes_);
    lock.unlock();
    if (too_much) trim();
    try {
      block = request_block(kind, capacity);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::out_of_memory) throw;
      trim();
      block = request_block(kind, capacity);
    }
    lock.lock();
    if (block.host != nullptr) extents_[number_of(block.host)] = {capacity, std::nullopt};
  } else {
    block = blocks.back();
    blocks.pop_back();
    cached_bytes_ -= capacity;
  }
  used_bytes_ += capacity;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return block;
}

Block MemoryPool::request_block(MemoryKind kind, std::size_t capacity) {
  if (device_.abandoned()) std::rethrow_exception(device_.loss());
  const std::string context = fmt::format("cannot allocate {} bytes", capacity);
  Block block{.capacity = capacity};
  if (kind == MemoryKind::staging) {
    void* address = nullptr;
    call(context, device_.backend().staging_allocate, device_.handle(), capacity, &address);
    block.host = static_cast<std::byte*>(address);
  } else {
    call(context, device_.backend().memory_allocate, device_.handle(), capacity, &block.memory);
    block.host = host_address(device_, block.memory);
  }
  return block;
}

std::shared_ptr<Allocation> MemoryPool::wrap(const Runtime& runtime, void* address,
                                             std::size_t bytes, std::function<void()> deleter) {
  const std::string context = fmt::format("cannot wrap {} bytes at {}", bytes, address);
  const auto& foreign = device_.plugin().foreign_memory;
  if (!foreign) {
    throw Error(ErrorCode::unsupported, fmt::format("{}: the {} backend takes no foreign memory",
                                                    context, device_.plugin().descriptor.name));
  }
  if ((address == nullptr && bytes > 0) || bytes > ~number_of(address)) {
    throw Error(ErrorCode::invalid_argument, context + ": that is no range of addresses");
  }
  auto allocation = make_handle(runtime, MemoryKind::wrapped, bytes);
  if (bytes > 0) {
    const std::scoped_lock lock(mutex_);
    if (overlap(address, bytes) != nullptr) {
      throw Error(ErrorCode::invalid_argument,
                  context + ": they overlap another buffer. Use that buffer, or a slice of it.");
    }
    lks_memory* memory = nullptr;
    call(context, foreign->wrap, device_.handle(), address, bytes, &memory);
    allocation->block = {memory, host_address(device_, memory), bytes};
    allocation->wrapped_address = address;
    extents_[number_of(address)] = {bytes, allocation};
  }
  allocation->deleter = std::move(deleter);
  return allocation;
}

const MemoryPool::Extent* MemoryPool::overlap(const void* address, std::size_t bytes) const {
  const auto after = extents_.lower_bound(number_of(address) + bytes);
  if (bytes == 0 || after == extents_.begin()) return nullptr;
  const auto& [start, extent] = *std::prev(after);
  return start + extent.bytes > number_of(address) ? &extent : nullptr;
}

bool MemoryPool::is_being_unwrapped(const void* address, std::size_t bytes) {
  check_not_forked();
  const std::scoped_lock lock(mutex_);
  const Extent* extent = overlap(address, bytes);
  return extent != nullptr && extent->wrap && extent->wrap->expired();
}

void MemoryPool::free(Allocation* allocation, bool was_held) noexcept {
  if (is_forked_child) return;
  const std::unique_ptr<Allocation> owner(allocation);
  MemoryPool& pool = allocation->pool;
  pool.take_back(*allocation);
  if (was_held) pool.held_bytes_ -= allocation->block.capacity;
  pool.waiters_.ring();
}

void MemoryPool::take_back(Allocation& allocation) noexcept {
  const Block& block = allocation.block;
  if (device_.abandoned()) return;
  if (allocation.kind == MemoryKind::wrapped) {
    if (block.capacity > 0) {
      if (const auto& foreign = device_.plugin().foreign_memory)
        foreign->unwrap(device_.handle(), block.memory);
      // Before the deleter runs, since after it the address may be handed out again.
      const std::scoped_lock lock(mutex_);
      extents_.erase(number_of(allocation.wrapped_address));
    }
    if (!allocation.deleter) return;
    // Freeing device memory waits for the whole device, and so for peers. The poller must not.
    if (!device_.asynchronous() || !InsideInstruction::now())
      return std::exchange(allocation.deleter, nullptr)();
    deleters_.run(std::move(allocation.deleter));
  } else if (block.capacity > 0) {
    const std::scoped_lock lock(mutex_);
    cache_[static_cast<std::size_t>(allocation.kind)][block.capacity].push_back(block);
    used_bytes_ -= block.capacity;
    cached_bytes_ += block.capacity;
  }
}

void MemoryPool::trim() noexcept {
  if (device_.abandoned()) return;
  decltype(cache_) taken;
  const auto for_each_block = [&](const auto& function) {
    for (const auto& by_capacity : taken) {
      for (const auto& [capacity, blocks] : by_capacity) std::ranges::for_each(blocks, function);
    }
  };
  {
    const std::scoped_lock lock(mutex_);
    taken.swap(cache_);
    cached_bytes_ = 0;
    for_each_block([&](const Block& block) { extents_.erase(number_of(block.host)); });
  }
  // Outside the lock, because freeing may wait for the device.
  for_each_block([&](const Block& block) {
    if (block.memory != nullptr) {
      device_.backend().memory_free(device_.handle(), block.memory);
    } else {
      device_.backend().staging_free(device_.handle(), block.host);
    }
  });
}

}  // namespace lockstep::detail
