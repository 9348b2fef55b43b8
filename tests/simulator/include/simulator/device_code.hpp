// Lets an ordinary C++ compiler take device code. Grids and blocks have one dimension.
#pragma once

#include <cmath>
#include <memory>
#include <tuple>
#include <type_traits>
#include <vector>

#include "simulator/runtime.hpp"

#define __global__
#define __device__
#define __shared__ static thread_local  // All threads of a block are fibers of one host thread.
#define threadIdx (::sim::position.thread)
#define blockIdx (::sim::position.block)
#define blockDim (::sim::position.threads)
#define gridDim (::sim::position.blocks)

struct dim3 {                                     // NOLINT(readability-identifier-naming)
  constexpr dim3(unsigned size = 1) : x(size) {}  // NOLINT(google-explicit-constructor)

  unsigned x;
};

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

// kernel<<<blocks, threads, 0, stream>>>, to be called with the arguments.
template <int Lanes, class... Parameters>
auto configure(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, std::size_t /*shared*/,
               Stream* stream) {
  return [=](Parameters... arguments) {
    const auto kept = std::make_shared<std::tuple<Parameters...>>(arguments...);
    const auto parameters = std::apply(
        [](auto&... each) { return std::vector<Parameter>{parameter_of(each)...}; }, *kept);
    return launch({reinterpret_cast<const void*>(kernel), blocks.x, threads.x, Lanes,
                   [kernel, kept] { std::apply(kernel, *kept); }},
                  parameters, stream);
  };
}

}  // namespace sim

inline void __syncthreads() { sim::synchronize_block(); }  // NOLINT(readability-identifier-naming)
