// Frozen at version 1: never edit this file to follow a change.
//
// A user's own calls on a GPU. Its argument is the backend's native API: cuda or hip.
#include <lockstep/creation.hpp>
#include <lockstep/cuda.hpp>
#include <lockstep/env.hpp>
#include <lockstep/hip.hpp>

#include "expect.hpp"

namespace {

namespace ls = lockstep;

template <class Native, class Create, class Set>
void run(const Create& create_stream, const Set& set_bytes) {
  ls::Env env({.device = 0});
  const ls::Tensor x = ls::zeros(env, {3}, ls::Type::u8);
  Native::submit(env, "set", ls::updates<std::uint8_t>(x),
                 [&](Native::Stream stream, std::span<std::uint8_t> bytes) {
                   EXPECT(set_bytes(bytes.data(), 7, 2, stream) == 0);
                 });
  typename Native::Stream own = nullptr;
  EXPECT(create_stream(&own, 1, 0) == 0);
  EXPECT(set_bytes(Native::template lend<std::uint8_t>(x, own).data(), 9, 1, own) == 0);
  Native::take_back(x, own);
  EXPECT(x.to_vector<std::uint8_t>() == std::vector<std::uint8_t>{9, 7, 0});
  env.close();
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return 2;
  return status_of([&] {
    if (arguments[1] == std::string("cuda")) {
      run<ls::Cuda>(cudaStreamCreateWithPriority, cudaMemsetAsync);
    } else {
      run<ls::Hip>(hipStreamCreateWithPriority, hipMemsetAsync);
    }
  });
}
