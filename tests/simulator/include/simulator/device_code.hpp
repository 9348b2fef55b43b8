// Lets an ordinary C++ compiler take device code. Grids and blocks have one dimension.
#pragma once

#include <array>
#include <cmath>
#include <memory>
#include <tuple>
#include <type_traits>
#include <vector>

#include "simulator/runtime.hpp"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static thread_local  // All threads of a block are fibers of one host thread.
#define threadIdx (::sim::position.thread)
#define blockIdx (::sim::position.block)
#define blockDim (::sim::position.threads)
#define gridDim (::sim::position.blocks)

namespace sim {

struct Position {
  dim3 thread;
  dim3 block;
  dim3 threads;
  dim3 blocks;
};

[[gnu::visibility("default")]] extern constinit thread_local Position position;

void synchronize_block();
int shuffle_xor(int value, int mask);

template <class T>
Parameter parameter_of(T& value) {
  constexpr auto kKind = !std::is_pointer_v<T>                       ? Parameter::value
                         : std::is_const_v<std::remove_pointer_t<T>> ? Parameter::reads
                                                                     : Parameter::writes;
  return {std::as_writable_bytes(std::span(&value, 1)), kKind};
}

// Copies the arguments, as a launch or a graph's node does.
template <int Lanes, class... Parameters>
Launch bind(const void* address, dim3 blocks, dim3 threads, void* const* arguments) {
  const auto kernel = reinterpret_cast<void (*)(Parameters...)>(const_cast<void*>(address));
  const auto kept = [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::make_shared<std::tuple<Parameters...>>(
        *static_cast<Parameters*>(arguments[Index])...);
  }(std::index_sequence_for<Parameters...>{});
  return {address,
          blocks.x,
          threads.x,
          Lanes,
          [kernel, kept] { std::apply(kernel, *kept); },
          std::apply([](auto&... each) { return std::vector<Parameter>{parameter_of(each)...}; },
                     *kept)};
}

// kernel<<<blocks, threads, 0, stream>>>, to be called with the arguments.
template <int Lanes, class... Parameters>
auto configure(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, std::size_t /*shared*/,
               Stream* stream) {
  return [=](Parameters... arguments) {
    const auto* address = reinterpret_cast<const void*>(kernel);
    const std::array<void*, sizeof...(Parameters)> addresses{static_cast<void*>(&arguments)...};
    note_signature(address, bind<Lanes, Parameters...>);
    return launch(bind<Lanes, Parameters...>(address, blocks, threads, addresses.data()), stream);
  };
}

}  // namespace sim

inline void __syncthreads() { sim::synchronize_block(); }  // NOLINT(readability-identifier-naming)
