// Frozen at version 1: never edit this file to follow a change.
//
// A synchronous device whose memory is the host's.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>

#include <lockstep/plugin/backend.hpp>
#include <lockstep/plugin/operation.hpp>

namespace backend {

namespace plugin = lockstep::plugin;

template <class T = std::byte>
T* at(lks_buffer buffer) {
  return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(buffer.memory) + buffer.offset);
}

struct Stream final : plugin::Stream {
  explicit Stream(const plugin::Host& lent) : host(lent) {}

  void upload(lks_buffer to, const void* from, std::uint64_t bytes) override {
    std::memcpy(at(to), from, bytes);
  }
  void download(void* to, lks_buffer from, std::uint64_t bytes) override {
    std::memcpy(to, at(from), bytes);
  }
  void copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) override {
    std::memcpy(at(to), at(from), bytes);
  }

  const plugin::Host host;
};

struct Device final : plugin::Device {
  static int count(const plugin::Host& /*host*/) { return 1; }

  static void describe(const plugin::Host& host, int /*index*/, lks_device_info& info) {
    plugin::copy_text(info.name, host.option("label"));
    info.flags = LKS_DEVICE_HOST_ADDRESSABLE;
    info.memory_bytes = info.largest_allocation = host.integer("memory_mib", 1, 1 << 20) << 20;
    info.alignment = 64;
  }

  Device(const plugin::Host& lent, int /*index*/) : host(lent) {}

  lks_memory* allocate(std::uint64_t bytes) override {
    return static_cast<lks_memory*>(allocate_staging(bytes));
  }
  void free(lks_memory* memory) noexcept override { free_staging(memory); }
  void* address(lks_memory* memory) noexcept override { return memory; }

  std::unique_ptr<plugin::Stream> create_stream(int /*role*/) override {
    return std::make_unique<Stream>(host);
  }

  const plugin::Host host;
};

plugin::OperationList core_set();

}  // namespace backend
