// Single operations, each awaited. Small products are timed in runs, of which the last is.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <functional>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/env.hpp>
#include <lockstep/learning.hpp>

#include "bench/benchmarks.hpp"

namespace lockstep::bench {
namespace {

struct Case {
  std::string name;
  std::string size;
  double amount;  // Of the unit's thousand millions.
  const char* unit;
  std::function<Tensor()> run;
  std::function<double(std::int64_t)> expected;  // Of an element.
  std::int64_t calls = 1;                        // In a run.
};

void measure(const Case& each) {
  constexpr int kSamples = 997;
  const std::vector<float> result = each.run().to_vector();
  for (std::int64_t i = std::ssize(result) - 1; i >= 0; i -= std::ssize(result) / kSamples + 1) {
    const double expected = each.expected(i);
    if (!(std::abs(result[i] - expected) <= 2e-3 * std::max(std::abs(expected), 1.0)))
      throw Error(ErrorCode::failed, fmt::format("element {} of {} is {}, and not {}", i, each.name,
                                                 result[i], expected));
  }
  std::vector<double> times;
  double total = 0;
  while (times.size() < 7 || (total < 0.2 && times.size() < 1000))
    total += times.emplace_back(seconds_of([&] {
      for (std::int64_t call = 1; call < each.calls; ++call) each.run();
      each.run().wait();
    }));
  const double seconds = median(times) / static_cast<double>(each.calls);
  fmt::print("{} {} {:.2f} {:.1f} {}\n", each.name, each.size, seconds * 1e6,
             each.amount / seconds / 1e9, each.unit);
}

void measure_matmul(const Env& env, std::int64_t m, std::int64_t n, std::int64_t k,
                    Transpose transpose = Transpose::none) {
  const bool flip_a = transpose == Transpose::a;
  const bool flip_b = transpose == Transpose::b;
  const Tensor a = uniform(env, flip_a ? Shape{k, m} : Shape{m, k});
  const Tensor b = uniform(env, flip_b ? Shape{n, k} : Shape{k, n});
  const Tensor c = empty(env, {m, n});
  const auto expected = [=, left = a.to_vector(), right = b.to_vector()](std::int64_t i) {
    double sum = 0;
    for (std::int64_t j = 0; j < k; ++j)
      sum += double{left[flip_a ? j * m + i / n : i / n * k + j]} *
             right[flip_b ? i % n * k + j : j * n + i % n];
    return sum;
  };
  measure({"matmul",
           fmt::format("{}x{}x{}{}", m, n, k,
                       flip_a   ? ",TN"
                       : flip_b ? ",NT"
                                : ""),
           2.0 * static_cast<double>(m * n * k), "GFLOP/s",
           [&] { return matmul(a, b, transpose, into(c)); }, expected,
           std::clamp<std::int64_t>(20'000'000 / (m * n * k), 1, 100)});
}

// Those of a step of the reference job, on one rank.
void measure_reference_products(const Env& env) {
  constexpr std::int64_t kBatch = 128;
  for (const auto& [inputs, outputs] : {std::array{784, 256}, {256, 128}, {128, 10}}) {
    measure_matmul(env, kBatch, outputs, inputs, Transpose::b);
    measure_matmul(env, outputs, inputs, kBatch, Transpose::a);
    if (inputs != 784) measure_matmul(env, kBatch, inputs, outputs);
  }
}

}  // namespace

void operations() {
  Env env;
  measure_reference_products(env);
  measure_matmul(env, 32, 256, 784);
  measure_matmul(env, 512, 512, 512);
  measure_matmul(env, 2048, 2048, 2048);
  if ((env.device().flags & LKS_DEVICE_ACCELERATOR) != 0) measure_matmul(env, 4096, 4096, 4096);

  constexpr std::int64_t kEdge = 2048;
  constexpr double kBytes = 4.0 * kEdge * kEdge;
  const std::string size = fmt::format("{0}x{0}", kEdge);
  const Tensor a = uniform(env, {kEdge, kEdge}, -1, 1);
  const Tensor y = empty(env, a.shape());
  const std::vector<float> values = a.to_vector();
  const Tensor b = ones(env, a.shape());
  measure({"add", size, 3 * kBytes, "GB/s", [&] { return add(a, b, into(y)); },
           [&](std::int64_t i) { return values[i] + 1; }});
  measure({"relu", size, 2 * kBytes, "GB/s", [&] { return relu(a, into(y)); },
           [&](std::int64_t i) { return std::max(values[i], 0.0F); }});
  measure({"sum", size, kBytes, "GB/s", [&] { return sum(a, 0); },
           [&](std::int64_t column) {
             double total = 0;
             for (std::int64_t row = 0; row < kEdge; ++row) total += values[row * kEdge + column];
             return total;
           }});
  env.close();
}

}  // namespace lockstep::bench
