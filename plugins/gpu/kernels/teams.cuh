// Reductions among the threads of a block, in the order of lks.sum.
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

// How many neighbouring terms a thread merges by itself.
inline constexpr int kRun = 16;

// NOLINTBEGIN(*-avoid-c-arrays): registers.

// Merges term(0) to term(kRun - 1).
template <class Term, class Merge>
__device__ auto merge_run(const Term& term, const Merge& merge) {
  const auto four = [&](int i) {
    return merge(merge(term(i), term(i + 1)), merge(term(i + 2), term(i + 3)));
  };
  return merge(merge(four(0), four(4)), merge(four(8), four(12)));
}

// Merges the terms from `begin` to `end`, at least one, where run(first) has merged those from
// `first` on, with a neutral value for any beyond the end. The members take a run each, and their
// results are kept like the digits of a binary counter. Every thread of the block must call it,
// with the same number of terms.
template <class Run, class Merge>
__device__ auto merge_terms(int64_t begin, int64_t end, int members, int spacing, const Run& run,
                            const Merge& merge) {
  const int64_t own = int64_t{thread_in_block() / spacing % members} * kRun;
  decltype(run(0)) partials[32];
  int kept = 0;
  for (int64_t round = 0, first = begin; first < end; ++round, first += int64_t{members} * kRun) {
    auto partial = merge_team(run(first + own), members, spacing, merge);
    for (int64_t bits = round; bits % 2 != 0; bits /= 2) partial = merge(partials[--kept], partial);
    partials[kept++] = partial;
  }
  for (; kept > 1; --kept) partials[kept - 2] = merge(partials[kept - 2], partials[kept - 1]);
  return partials[0];  // NOLINT(clang-analyzer-core.uninitialized.UndefReturn): there is a term.
}
// NOLINTEND(*-avoid-c-arrays)

}  // namespace lockstep::gpu
