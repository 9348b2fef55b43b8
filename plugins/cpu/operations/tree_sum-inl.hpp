// Sums in the order of lks.sum. Any aligned run of 2^n terms is a subtree of that order.
#if defined(LOCKSTEP_CPU_TREE_SUM_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_TREE_SUM_INL
#undef LOCKSTEP_CPU_TREE_SUM_INL
#else
#define LOCKSTEP_CPU_TREE_SUM_INL
#endif

#include <array>

#include <lockstep/plugin/shard_tree.hpp>

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

inline constexpr int64_t kLongestRun = 2048;

// Of 1 to kLongestRun values.
template <class T>
T sum_of_run(const T* values, int64_t count) {
  std::array<std::array<T, kLongestRun / 2>, 2> levels;
  for (std::size_t level = 0; count > 1; level ^= 1U, count -= count / 2) {
    const T* HWY_RESTRICT from = values;
    T* HWY_RESTRICT to = levels[level].data();
    for (int64_t i = 0; i < count / 2; ++i) to[i] = from[2 * i] + from[2 * i + 1];
    if (count % 2 != 0) to[count / 2] = from[count - 1];
    values = to;
  }
  return values[0];
}

// The sum of the terms, at least one, given the sum of each run of them.
template <class SumOfRun>
// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
auto sum_in_runs(plugin::Range terms, const SumOfRun& of_run) {
  if (terms.size() <= kLongestRun) return of_run(terms);
  const int64_t split = plugin::split_of(terms);
  return sum_in_runs({terms.begin, split}, of_run) + sum_in_runs({split, terms.end}, of_run);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
