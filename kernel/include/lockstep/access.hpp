// How an instruction declares the buffers that it uses. Its dependencies come from these alone.
//
// Thread safety: any thread may call these.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <lockstep/buffer.hpp>

namespace lockstep {

enum class Access : std::uint8_t {
  read,
  write,   // Sets every byte and ignores what was there, so it also clears a failure.
  update,  // Reads and writes.
  order,   // Takes its turn like a write, but neither touches the bytes nor passes on a failure.
};

// The buffer must exist during the call that takes this, and no longer.
struct Use {
  const Buffer* buffer = nullptr;
  Access access = Access::read;
};

// A use that reaches a host function as a std::span<T>.
template <class T>
struct TypedUse : Use {
  using Element = T;
};

namespace detail {

[[noreturn]] void refuse_elements(const Buffer& buffer, std::size_t size);

template <class T>
TypedUse<T> typed_use(const Buffer& buffer, Access access) {
  static_assert(std::is_trivially_copyable_v<T>);
  if (buffer.size() % sizeof(T) != 0 || buffer.offset() % alignof(T) != 0) {
    refuse_elements(buffer, sizeof(T));
  }
  return {{&buffer, access}};
}

}  // namespace detail

template <class T = std::byte>
[[nodiscard]] TypedUse<const T> reads(const Buffer& buffer) {
  return detail::typed_use<const T>(buffer, Access::read);
}

template <class T = std::byte>
[[nodiscard]] TypedUse<T> writes(const Buffer& buffer) {
  return detail::typed_use<T>(buffer, Access::write);
}

template <class T = std::byte>
[[nodiscard]] TypedUse<T> updates(const Buffer& buffer) {
  return detail::typed_use<T>(buffer, Access::update);
}

}  // namespace lockstep
