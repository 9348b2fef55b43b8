// The definitions of the loss and of the optimisers' steps.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include <lockstep/plugin/elementary.h>
#include <lockstep/plugin/operations.h>

#include "check/operation_test.hpp"

namespace lockstep::check {
namespace {

using Labels = std::vector<int64_t>;

Array floats(const Doubles& values) { return Array::of(LKS_F32, values); }

// Adds a row's loss, or its gradient, as the arithmetic defines them.
void add_exact_row(Doubles& results, std::span<const double> logits, int64_t label,
                   std::optional<float> scale) {
  const float peak = single(std::ranges::max(logits));
  std::vector<float> terms;
  for (const double logit : logits) terms.push_back(lks_exp(single(logit) - peak));
  const float total = tree_sum(terms);
  if (!scale) return results.push_back(lks_log(total) + (peak - single(logits[label])));
  for (int64_t i = 0; i < std::ssize(terms); ++i)
    results.push_back((terms[i] / total - (i == label ? 1.0F : 0.0F)) * *scale);
}

Arguments loss_call(bool is_backward, const Doubles& logits, const Labels& labels,
                    int64_t classes) {
  constexpr double kScale = 0.3;
  const int64_t rows = std::ssize(labels);
  Doubles exact;
  Doubles results;
  Doubles tolerances;
  for (int64_t row = 0; row < rows; ++row) {
    const auto values = std::span(logits).subspan(row * classes, classes);
    add_exact_row(exact, values, labels[row],
                  is_backward ? std::optional(single(kScale)) : std::nullopt);
    const double peak = std::ranges::max(values);
    double total = 0;
    for (const double logit : values) total += std::exp(logit - peak);
    for (int64_t i = 0; is_backward && i < classes; ++i) {
      results.push_back((std::exp(values[i] - peak) / total - (i == labels[row] ? 1 : 0)) * kScale);
      tolerances.push_back(1e-5 * kScale);
    }
    if (is_backward) continue;
    results.push_back(std::log(total) + peak - values[labels[row]]);
    tolerances.push_back(1e-5 * (1 + results.back()));
  }
  Arguments arguments{near(floats(exact), results, tolerances), floats(logits),
                      Array::of_indices(labels), rows, classes};
  if (is_backward) arguments.emplace_back(kScale);
  return arguments;
}

template <bool IsBackward>
void cross_entropy(const OperationTest& test) {
  for (const int64_t wrong : {int64_t{-1}, int64_t{3}, int64_t{1} << 40}) {
    Arguments arguments = loss_call(IsBackward, Doubles(6), {0, 0}, 3);
    arguments[2] = Array::of_indices({0, wrong});
    test.expect_refusal(arguments);
  }
  for (const auto& [rows, classes] :
       {std::array{0, 4}, {3, 1}, {33, 10}, {9, 65}, {20, 3000}, {2, 9001}}) {
    Labels labels(rows);
    for (int row = 0; row < rows; ++row) labels[row] = row * 157 % classes;
    for (const double bound : {1.0, 60.0, 1e4})
      test.expect(loss_call(IsBackward, noise(LKS_F32, int64_t{rows} * classes, 1, bound), labels,
                            classes));
  }
  test.expect(loss_call(IsBackward, noise(LKS_F32, 1031L * 1021, 1, 5), Labels(1031, 7), 1021));
  constexpr double kNever = -std::numeric_limits<double>::infinity();
  test.expect(
      loss_call(IsBackward, {kNever, 1, 2, 3, kNever, kNever, 0, kOddNaN, 0}, {1, 0, 0}, 3));
}

constexpr std::array kParameterCounts{0, 1, 1003, 70'001, kLarge};

void sgd(const OperationTest& test) {
  constexpr double kRate = 0.05;
  constexpr double kMomentum = 0.9;
  for (const double decay : {0.0, 0.01}) {
    for (const int count : kParameterCounts) {
      const Doubles weight = noise(LKS_F32, count, 1);
      const Doubles velocity = noise(LKS_F32, count, 2);
      Doubles gradient = noise(LKS_F32, count, 3);
      if (count > 1) gradient[1] = kOddNaN;
      const Doubles faster = generate(count, [&](int64_t i) {
        return single(kMomentum) * single(velocity[i]) +
               (single(gradient[i]) + single(decay) * single(weight[i]));
      });
      const Doubles moved = generate(
          count, [&](int64_t i) { return single(weight[i]) - single(kRate) * single(faster[i]); });
      test.expect({updated(floats(weight), floats(moved)),
                   updated(floats(velocity), floats(faster)), floats(gradient), count, kRate,
                   kMomentum, decay});
    }
  }
}

void adamw(const OperationTest& test) {
  constexpr double kBeta1 = 0.9;
  constexpr double kBeta2 = 0.999;
  constexpr double kKeep = 0.9999;
  constexpr double kStep = 0.03;
  constexpr double kCorrection = 0.07;
  constexpr double kEpsilon = 1e-3;
  for (const int count : kParameterCounts) {
    const Doubles weight = noise(LKS_F32, count, 1);
    const Doubles first = noise(LKS_F32, count, 2);
    Doubles second = noise(LKS_F32, count, 3, 0.01);
    for (double& value : second) value = std::abs(value);
    Doubles gradient = noise(LKS_F32, count, 4);
    if (count > 1) gradient[1] = kOddNaN;
    const Doubles mean = generate(count, [&](int64_t i) {
      return single(kBeta1) * single(first[i]) + single(1 - kBeta1) * single(gradient[i]);
    });
    const Doubles square = generate(count, [&](int64_t i) {
      return single(kBeta2) * single(second[i]) +
             single(1 - kBeta2) * single(gradient[i] * gradient[i]);
    });
    const Doubles moved = generate(count, [&](int64_t i) {
      const float divisor = std::sqrt(single(square[i])) / single(kCorrection) + single(kEpsilon);
      return single(weight[i]) * single(kKeep) - single(kStep) * (single(mean[i]) / divisor);
    });
    test.expect({updated(floats(weight), floats(moved)), updated(floats(first), floats(mean)),
                 updated(floats(second), floats(square)), floats(gradient), count, kBeta1, kBeta2,
                 kKeep, kStep, kCorrection, kEpsilon});
  }
}

}  // namespace

std::vector<Reference> learning_references() {
  return {{LKS_OP_SOFTMAX_CROSS_ENTROPY, plugin::kF32, cross_entropy<false>},
          {LKS_OP_SOFTMAX_CROSS_ENTROPY_BACKWARD, plugin::kF32, cross_entropy<true>},
          {LKS_OP_SGD, plugin::kF32, sgd},
          {LKS_OP_ADAMW, plugin::kF32, adamw}};
}

}  // namespace lockstep::check
