// What cuda.hpp and hip.hpp share. The public members of Native are public API, as those of Cuda
// and Hip.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include <lockstep/tensor.hpp>

namespace lockstep::detail {

// Each throws ErrorCode::unsupported unless the backend's native API has this name.
using NativeFunction =
    std::function<void(void* stream, std::span<const std::span<std::byte>> uses)>;
void submit_native(const Runtime& runtime, std::string_view api, std::string_view name,
                   std::span<const Use> uses, NativeFunction function);
[[nodiscard]] void* native_address(const Buffer& buffer, std::string_view api);
void hand_to_stream(std::span<const Buffer> buffers, std::string_view api, void* stream);
void take_from_stream(std::span<const Buffer> buffers, std::string_view api, void* stream);

// `Api` has the Stream type, a kName, and take_error(), which clears the calling thread's last
// error and describes it. That must be compiled into the user's program: each program and library
// may have a runtime of its own, with its own last error.
template <class Api>
class Native {
 public:
  using Stream = typename Api::Stream;  // NOLINT(readability-redundant-typename): for hipcc.

  // Runs a function that launches the user's own device code, in program order:
  //
  //   submit(env, "axpy", reads(x), updates(y), [](Stream stream, auto from, auto to) { ... });
  //
  // The function gets the compute stream, and a std::span of device memory for each use. It runs
  // with the device current, on any thread, and must only enqueue work, and only on that stream.
  // The instruction completes when that work has. An exception or a launch error fails it.
  template <class... UsesThenFunction>
  static void submit(const Runtime& runtime, std::string_view name,
                     UsesThenFunction&&... arguments) {
    static_assert(sizeof...(arguments) > 0, "the last argument must be a function");
    submit_function(runtime, name,
                    std::forward_as_tuple(std::forward<UsesThenFunction>(arguments)...),
                    std::make_index_sequence<sizeof...(arguments) - 1>{});
  }

  // Makes later work on the caller's own stream wait for the submitted instructions that use the
  // tensor, and returns its elements. The host waits until those have been issued to the device.
  // The memory is the caller's until take_back, and the tensor must be kept until then.
  template <class T = float>
  [[nodiscard]] static std::span<T> lend(const Tensor& tensor, Stream stream) {
    const Buffer& buffer = tensor.buffer_as(type_of<T>());
    hand_to_stream({&buffer, 1}, Api::kName, stream);
    return {static_cast<T*>(native_address(buffer, Api::kName)), buffer.size() / sizeof(T)};
  }

  // Makes later instructions on the tensor wait for all that the caller's own stream holds now.
  static void take_back(const Tensor& tensor, Stream stream) {
    take_from_stream({&tensor.buffer(), 1}, Api::kName, stream);
  }

 private:
  template <class T>
  static std::span<T> typed(std::span<std::byte> bytes) {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  template <class Arguments, std::size_t... Index>
  static void submit_function(const Runtime& runtime, std::string_view name, Arguments arguments,
                              std::index_sequence<Index...> /*uses*/) {
    const std::array<Use, sizeof...(Index)> uses{std::get<Index>(arguments)...};
    auto call = [function = std::get<sizeof...(Index)>(std::move(arguments))](
                    void* stream,
                    [[maybe_unused]] std::span<const std::span<std::byte>> memory) mutable {
      static_cast<void>(Api::take_error());  // An earlier one is not this function's.
      function(static_cast<Stream>(stream),
               typed<typename std::remove_cvref_t<std::tuple_element_t<Index, Arguments>>::Element>(
                   memory[Index])...);
      if (const std::string error = Api::take_error(); !error.empty())
        throw Error(ErrorCode::failed, error);
    };
    submit_native(runtime, Api::kName, name, uses, std::move(call));
  }
};

}  // namespace lockstep::detail
