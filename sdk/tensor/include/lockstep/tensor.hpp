// Dense, row-major arrays on an Env's device.
//
// Thread safety: as for std::shared_ptr. Threads may share const calls; assigning needs the object
// alone. Instructions on the same elements run in the order in which they were submitted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <lockstep/plugin/types.hpp>
#include <lockstep/runtime.hpp>
#include <lockstep/shape.hpp>

namespace lockstep {

enum class Type : std::uint8_t {
  f32 = LKS_F32,
  f64 = LKS_F64,
  f16 = LKS_F16,
  bf16 = LKS_BF16,
  i32 = LKS_I32,
  i64 = LKS_I64,
  u8 = LKS_U8
};

// The host's types for f16 and bf16, and convert<To>(value), which converts as a cast does.
using plugin::BFloat16;
using plugin::convert;
using plugin::Half;

template <class T>
consteval Type type_of() {
  for (lks_type type = 0; type < plugin::kTypeCount; ++type) {
    if (plugin::visit_type(type, []<class Known>(Known) { return std::is_same_v<Known, T>; }))
      return static_cast<Type>(type);
  }
  throw Error(ErrorCode::invalid_argument, "a tensor cannot hold this C++ type");
}

[[nodiscard]] constexpr std::size_t size_of(Type type) {
  return plugin::type_size(static_cast<lks_type>(type));
}
[[nodiscard]] constexpr std::string_view to_string(Type type) {
  return plugin::type_name(static_cast<lks_type>(type));
}

// A view of a buffer. Copies, slices and reshapes refer to the same elements, and `const` protects
// the view, not them.
class Tensor {
 public:
  // Refers to nothing. Using it is an error.
  Tensor() = default;

  // The buffer must hold exactly these elements, aligned.
  Tensor(Buffer buffer, const Shape& shape, Type type = Type::f32);

  [[nodiscard]] explicit operator bool() const noexcept { return static_cast<bool>(buffer_); }
  [[nodiscard]] const Shape& shape() const noexcept { return shape_; }
  [[nodiscard]] std::int64_t elements() const noexcept { return shape_.elements(); }
  [[nodiscard]] Type type() const noexcept { return type_; }
  [[nodiscard]] const Buffer& buffer() const noexcept { return buffer_; }
  [[nodiscard]] const Runtime& runtime() const { return buffer_.runtime(); }

  // Along the first axis: the rows from `begin` up to and without `end`; one row, without that
  // axis.
  [[nodiscard]] Tensor slice(std::int64_t begin, std::int64_t end) const;
  [[nodiscard]] Tensor operator[](std::int64_t row) const;

  [[nodiscard]] Tensor reshape(const Shape& shape) const;

  // These three wait for the instructions that write the tensor, and throw if one has failed.
  // T must be the tensor's own type.
  void wait() const { runtime().wait(buffer_); }

  template <class T = float>
  [[nodiscard]] std::vector<T> to_vector() const {
    std::vector<T> values(buffer_as(type_of<T>()).size() / sizeof(T));
    runtime().read(std::as_writable_bytes(std::span(values)), buffer_);
    return values;
  }

  // The only element.
  template <class T = float>
  [[nodiscard]] T item() const {
    T value{};
    read_item(type_of<T>(), std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  // The buffer, after a check of the type.
  [[nodiscard]] const Buffer& buffer_as(Type type) const;

 private:
  void read_item(Type type, std::span<std::byte> to) const;

  Buffer buffer_;
  Shape shape_;
  Type type_ = Type::f32;
};

// Such as "f32[2, 3]".
[[nodiscard]] std::string describe(const Tensor& tensor);

// Uses for Runtime::submit. T must be the tensor's own type.
template <class T = float>
[[nodiscard]] TypedUse<const T> reads(const Tensor& tensor) {
  return reads<T>(tensor.buffer_as(type_of<T>()));
}

template <class T = float>
[[nodiscard]] TypedUse<T> writes(const Tensor& tensor) {
  return writes<T>(tensor.buffer_as(type_of<T>()));
}

template <class T = float>
[[nodiscard]] TypedUse<T> updates(const Tensor& tensor) {
  return updates<T>(tensor.buffer_as(type_of<T>()));
}

// The last argument of an operation. Left out, the result is a new tensor; with into(y), it is y.
struct Into {
  const Tensor* tensor = nullptr;
};

[[nodiscard]] inline Into into(const Tensor& tensor) { return {&tensor}; }

}  // namespace lockstep
