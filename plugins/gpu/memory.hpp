// Device memory. A handle of the ABI is the address itself.
#pragma once

#include <cstddef>
#include <utility>

#include "errors.hpp"

namespace lockstep::gpu {

// An address on the device, which the host must not follow.
class Pointer {
 public:
  explicit Pointer(lks_buffer buffer)
      : address_(reinterpret_cast<std::byte*>(buffer.memory) + buffer.offset) {}

  template <class T = std::byte>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(address_);
  }

  template <class T>
  // NOLINTNEXTLINE(google-explicit-constructor): a kernel's parameter names the type.
  operator T*() const {
    return as<T>();
  }

 private:
  std::byte* address_;
};

// Both may wait for the whole device.
[[nodiscard]] inline void* allocate_on(const vendor::Context& context, std::size_t bytes,
                                       const char* failure = "the device has no room") {
  const Scope scope(context);
  void* address = nullptr;
  check(GPU(Malloc)(&address, bytes), failure);
  return address;
}

inline void free_on(const vendor::Context& context, void* address) noexcept {
  const Scope scope(context);
  ignore(GPU(Free)(address));
}

// Memory that the plugin keeps for the work of one stream.
class Scratch {
 public:
  Scratch(const vendor::Context& context, std::size_t bytes, const char* failure)
      : context_(context),
        data_(static_cast<std::byte*>(allocate_on(context, bytes, failure))),
        bytes_(bytes) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != nullptr) free_on(context_, data_);
  }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  // For memory that the device may still be using.
  void leak() noexcept { data_ = nullptr; }

 private:
  const vendor::Context context_;
  std::byte* data_;
  const std::size_t bytes_;
};

}  // namespace lockstep::gpu
