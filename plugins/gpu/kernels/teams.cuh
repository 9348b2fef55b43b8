// Reductions among the threads of a block, in an order that is the same at any width of a warp.
#pragma once

#include <bit>

#include "kernels/launch.cuh"

namespace lockstep::gpu {

// The power of two that covers `size`, up to `most`.
inline int power_of_two_for(int64_t size, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(size, 1, most))));
}

// The value of the thread whose number differs from this one's by the bit.
// NOLINTBEGIN(*-avoid-c-arrays): shared memory and registers.
template <class T>
__device__ T from_partner(T value, int bit) {
  if (bit >= vendor::kLanes) {
    __shared__ T values[kThreads];
    values[thread_in_block()] = value;
    __syncthreads();
    value = values[thread_in_block() ^ bit];
    __syncthreads();
    return value;
  }
  int words[sizeof(T) / sizeof(int)];
  __builtin_memcpy(words, &value, sizeof(T));
  for (int& word : words) word = vendor::shuffle_xor(word, bit);
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}
// NOLINTEND(*-avoid-c-arrays)

// A team is `members` threads that lie `spacing` apart, both powers of two. Gives each of them the
// merged value of all, for a commutative merge. Every thread of the block must call it.
template <class T, class Merge>
__device__ T merge_team(T value, int members, int spacing, const Merge& merge) {
  for (int bit = spacing; bit < members * spacing; bit *= 2)
    value = merge(value, from_partner(value, bit));
  return value;
}

}  // namespace lockstep::gpu
