// What the simulator's files share. All its state is leaked, since exit handlers may still call it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "simulator/control.hpp"
#include "simulator/runtime.hpp"

namespace sim {

[[noreturn]] void breach(const std::string& rule);
void count(const std::string& name);

// devices.cpp. A device's number is its place among the visible ones.

// Runs the body of a runtime call, unless the runtime is unusable, and notes an error as the last.
// A call that needs a device opens the current one's context.
Status call(const std::function<Status()>& body, bool needs_device = true);

[[nodiscard]] bool has_called_runtime();  // This thread, but for choosing a device.
[[nodiscard]] int current_device();
[[nodiscard]] int physical(int device);
[[nodiscard]] bool is_loaded(const void* kernel);
void check_not_unloaded(const char* library);
void check_current(int device, const char* what);
[[nodiscard]] std::atomic<Status>& sticky_error();

// memory.cpp

// For each stream, how much of its work is known to come first.
using Clock = std::map<const Stream*, std::uint64_t>;

struct Access {
  const void* address;
  std::size_t bytes;  // 0 if unknown.
  bool writes;
};

// Checks that the work at the stream's `clock` follows every other use of the allocation.
void note_access(const Access& access, const Stream* stream, int device, const Clock& clock);
[[nodiscard]] bool take_memory(std::int64_t bytes);  // Of the current device, for a library.
[[nodiscard]] bool is_device_memory(const void* address);
[[nodiscard]] bool is_pinned(const void* address);

// Device addresses lie in a range that is never mapped, and their bytes this far above.
inline constexpr std::size_t kRange = std::size_t{1} << 38U;

// The address at which simulated hardware reaches the bytes.
template <class T = std::byte>
[[nodiscard]] T* on_device(const void* address) {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(address));
  return reinterpret_cast<T*>(is_device_memory(address) ? bytes + kRange : bytes);
}

// streams.cpp

void enqueue(Stream* stream, const std::vector<Access>& accesses, std::function<void()> work);
[[nodiscard]] Status enqueue_kernel(const Launch& work, Stream* stream);
void synchronize_device();

// While NCCL has yet to put its work on the stream, nobody else may.
void reserve(Stream* stream, bool reserved);
[[nodiscard]] int device_of(const Stream* stream);

// blocks.cpp

void run_grid(const Launch& launch, std::uint64_t seed);

// nccl.cpp

[[nodiscard]] bool is_collective_running();

}  // namespace sim
