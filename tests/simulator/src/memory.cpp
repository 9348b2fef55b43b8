// Device and pinned memory, and the races between the streams that use it.
//
// A race is found when the second of two unordered uses is enqueued, from the streams' vector
// clocks, and so on every run. Allocations are the unit, since a kernel's extent is unknown.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "simulator.hpp"

namespace sim {
namespace {

constexpr std::size_t kPage = std::size_t{64} << 10U;
constexpr std::size_t kAlignment = 256;
constexpr std::size_t kMostPoisoned = std::size_t{1} << 20U;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

struct Allocation {
  std::size_t bytes;
  int device;  // -1 for pinned memory.
  Clock written{};
  Clock read{};
};

struct Memory {
  // No address is given out twice, and each allocation ends just before a page that is not mapped.
  std::byte* const base = static_cast<std::byte*>(
      mmap(nullptr, 2 * kRange, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

  std::mutex mutex;  // Guards the rest.
  std::size_t next = 0;
  std::map<int, std::size_t> used;
  std::map<const std::byte*, Allocation> live;

  // The allocation that the address is in, or at the very end of.
  auto find(const void* address) {
    const auto* byte = static_cast<const std::byte*>(address);
    auto found = live.upper_bound(byte);
    if (found == live.begin()) return live.end();
    --found;
    return byte <= found->first + found->second.bytes ? found : live.end();
  }
};

Memory& memory() {
  static auto* const kMemory = new Memory;
  return *kMemory;
}

bool follows(const Clock& clock, const Clock& uses) {
  return std::ranges::all_of(uses, [&](const auto& use) {
    return clock.contains(use.first) && clock.at(use.first) >= use.second;
  });
}

std::size_t checksum(const void* bytes, std::size_t size) {
  return std::hash<std::string_view>{}({static_cast<const char*>(bytes), size});
}

}  // namespace

bool is_device_memory(const void* address) {
  return address >= memory().base && address < memory().base + kRange;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(memory().mutex);
  return !is_device_memory(address) && memory().find(address) != memory().live.end();
}

void note_access(const Access& access, const Stream* stream, int device, const Clock& clock) {
  const std::scoped_lock lock(memory().mutex);
  const auto found = memory().find(access.address);
  if (found == memory().live.end()) {
    breach(is_device_memory(access.address) ? "the device was given memory that has been freed"
                                            : "the device was given pageable memory of the host");
  }
  Allocation& allocation = found->second;
  if (static_cast<const std::byte*>(access.address) + access.bytes >
      found->first + allocation.bytes)
    breach("a range goes beyond its allocation");
  if (allocation.device >= 0 && allocation.device != device)
    breach("a stream was given another device's memory");
  if (!follows(clock, allocation.written))
    breach("a stream uses memory without waiting for the stream that writes it");
  if (access.writes && !follows(clock, allocation.read))
    breach("a stream overwrites memory without waiting for a stream that reads it");
  if (access.writes) allocation.written = allocation.read = {};
  (access.writes ? allocation.written : allocation.read)[stream] = clock.at(stream);
}

bool take_memory(std::int64_t bytes) {
  const std::scoped_lock lock(memory().mutex);
  std::size_t& used = memory().used[current_device()];
  if (std::cmp_greater(used + bytes, get("memory"))) return false;
  used += bytes;
  return true;
}

Status allocate(void** address, std::size_t bytes) {
  return call([&] {
    const std::scoped_lock lock(memory().mutex);
    std::size_t& used = memory().used[current_device()];
    if (std::cmp_greater(used + bytes, get("memory"))) return kOutOfMemory;
    const std::size_t pages = round_up(bytes, kPage);
    std::byte* first_page = memory().base + memory().next;
    std::byte* start = first_page + pages - round_up(bytes, kAlignment);
    memory().next += pages + kPage;
    if (memory().next > kRange || mprotect(first_page + kRange, pages, PROT_READ | PROT_WRITE) != 0)
      return kOutOfMemory;
    std::memset(start + kRange, 0xFF, std::min(bytes, kMostPoisoned));
    used += bytes;
    memory().live.emplace(start, Allocation{bytes, current_device()});
    count("allocations");
    *address = start;
    return kSuccess;
  });
}

Status allocate_pinned(void** address, std::size_t bytes, unsigned /*flags*/) {
  return call([&] {
    *address = operator new(bytes + 1, std::align_val_t{kAlignment});  // No two ranges touch.
    const std::scoped_lock lock(memory().mutex);
    memory().live.emplace(static_cast<std::byte*>(*address), Allocation{bytes, -1});
    count("allocations");
    return kSuccess;
  });
}

Status release(void* address) {
  return call([&] {
    synchronize_device();
    const std::scoped_lock lock(memory().mutex);
    const auto entry = memory().live.extract(static_cast<std::byte*>(address));
    if (!entry) breach("memory was freed that is not allocated");
    const std::size_t bytes = entry.mapped().bytes;
    if (entry.mapped().device < 0) {
      operator delete(address, std::align_val_t{kAlignment});
      return kSuccess;
    }
    memory().used[entry.mapped().device] -= bytes;
    const std::size_t pages = round_up(bytes, kPage);
    std::byte* first_page = on_device(address) + round_up(bytes, kAlignment) - pages;
    madvise(first_page, pages, MADV_DONTNEED);
    mprotect(first_page, pages, PROT_NONE);
    return kSuccess;
  });
}

Status look_up(PointerAttributes* attributes, const void* address) {
  return call([&] {
    const std::scoped_lock lock(memory().mutex);
    const auto found = memory().find(address);
    *attributes = {};
    if (found == memory().live.end() || address == found->first + found->second.bytes)
      return kSuccess;
    const int device = found->second.device;
    void* same = const_cast<void*>(address);
    *attributes = {device < 0 ? 1 : 2, std::max(device, 0), same, device < 0 ? same : nullptr, 0};
    return kSuccess;
  });
}

Status copy(void* to, const void* from, std::size_t bytes, Direction direction, Stream* stream) {
  return call([&] {
    check_current(device_of(stream), "a copy's stream");
    if (is_device_memory(to) != (direction != kDeviceToHost) ||
        is_device_memory(from) != (direction != kHostToDevice))
      return kInvalidValue;
    const bool watched = direction == kHostToDevice && is_pinned(from);
    const std::size_t before = watched ? checksum(from, bytes) : 0;
    enqueue(stream, {{from, bytes, false}, {to, bytes, true}}, [=] {
      if (watched && checksum(from, bytes) != before)
        breach("the host changed the source of a pending upload");
      std::memcpy(on_device(to), on_device(from), bytes);
    });
    return kSuccess;
  });
}

Status fill(void* to, int value, std::size_t bytes, Stream* stream) {
  return call([&] {
    check_current(device_of(stream), "a fill's stream");
    enqueue(stream, {{to, bytes, true}}, [=] { std::memset(on_device(to), value, bytes); });
    return kSuccess;
  });
}

}  // namespace sim
