// The device, its memory and its streams. lockstep/plugin/abi.h has each method's contract.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>

#include <lockstep/plugin/backend.hpp>
#include <lockstep/plugin/operation.hpp>

namespace backend {

namespace plugin = lockstep::plugin;

// A memory handle can be anything but null. Here it is an address.
template <class T = std::byte>
T* at(lks_buffer buffer) {
  return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(buffer.memory) + buffer.offset);
}

// This one is synchronous: a call returns when its work is done, and several threads call at once.
class Stream final : public plugin::Stream {
 public:
  void upload(lks_buffer to, const void* from, std::uint64_t bytes) override {
    std::memcpy(at(to), from, bytes);
  }
  void download(void* to, lks_buffer from, std::uint64_t bytes) override {
    std::memcpy(to, at(from), bytes);
  }
  void copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) override {
    std::memcpy(at(to), at(from), bytes);
  }
};

// Users set it as @NAME@.memory_mib.
inline constexpr lks_option kMemoryOption{
    sizeof(lks_option), LKS_OPTION_INTEGER, "memory_mib", "4096",
    "The largest allocation that Lockstep may ask for, in MiB"};

class Device final : public plugin::Device {
 public:
  // With no device, throw plugin::Error(LKS_NO_DEVICE, "the cause").
  static int count(const plugin::Host& /*host*/) { return 1; }

  static void describe(const plugin::Host& host, int /*index*/, lks_device_info& info) {
    plugin::copy_text(info.name, "@NAME@ device");
    info.memory_bytes = info.largest_allocation = host.integer(kMemoryOption.name, 1, 1 << 30)
                                                  << 20;
    info.alignment = 64;
  }

  Device(const plugin::Host& /*host*/, int /*index*/) {}

  // std::bad_alloc, like any exception, reaches the host as an error.
  lks_memory* allocate(std::uint64_t bytes) override {
    return static_cast<lks_memory*>(allocate_staging(bytes));
  }
  void free(lks_memory* memory) noexcept override { free_staging(memory); }

  std::unique_ptr<plugin::Stream> create_stream(int /*role*/) override {
    return std::make_unique<Stream>();
  }
};

plugin::OperationList core_set();

}  // namespace backend
