// The benchmarks of `lockstep bench`. They use the public API alone, and throw at a wrong result.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace lockstep::bench {

// Prints "graph work ns_per_task" lines.
void tasks(int count);

// Prints "bytes microseconds" lines on rank 0.
void all_reduce();

// Prints "operation size microseconds rate unit" lines.
void operations();

template <class Function>
double seconds_of(const Function& function) {
  const auto start = std::chrono::steady_clock::now();
  function();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace lockstep::bench
