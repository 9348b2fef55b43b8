// Softmax cross-entropy and its gradient.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include <lockstep/plugin/elementary.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/loss.cpp"
#include <hwy/foreach_target.h>

#include "operations/tree_sum-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// The greatest of a row, and the sum of exp(logit - peak). A NaN reaches the sum.
struct Normalizer {
  float peak;
  float total;
};

// If `terms` is given, it gets the terms of the sum.
Normalizer normalizer_of(const float* logits, int64_t classes, float* terms) {
  constexpr int64_t kGroup = 16;  // Few classes are rounded up to a whole vector.
  float peak = logits[0];
  for (int64_t i = 1; i < classes; ++i) peak = logits[i] > peak ? logits[i] : peak;
  const auto of_run = [=](plugin::Range run) {
    std::array<float, kLongestRun> values;
    const int64_t groups = (run.size() + kGroup - 1) / kGroup;
    std::fill_n(&values[(groups - 1) * kGroup], kGroup, peak);
    std::copy_n(logits + run.begin, run.size(), values.data());
    for (int64_t i = 0; i < groups * kGroup; ++i) values[i] = lks_exp(values[i] - peak);
    if (terms != nullptr) std::copy_n(values.data(), run.size(), terms + run.begin);
    return sum_of_run(values.data(), run.size());
  };
  return {peak, sum_in_runs({0, classes}, of_run)};
}

// Calls body(row, label) for each row.
template <class Body>
void for_rows(const Stream& stream, Pointer labels, int64_t rows, int64_t classes,
              const Body& body) {
  spread(stream.host(), rows, rows_per_piece(4 * classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t label = labels.as<int64_t>()[row];
      if (label < 0 || label >= classes) {
        throw plugin::Error(LKS_INVALID_ARGUMENT,
                            fmt::format("label {} of row {} is out of range: there are {} classes",
                                        label, row, classes));
      }
      body(row, label);
    }
  });
}

void forward(Stream& stream, lks_type /*type*/, Pointer losses, Pointer logits, Pointer labels,
             int64_t rows, int64_t classes) {
  for_rows(stream, labels, rows, classes, [&](int64_t row, int64_t label) {
    const float* values = logits.as<float>() + row * classes;
    const auto [peak, total] = normalizer_of(values, classes, nullptr);
    losses.as<float>()[row] = plugin::canonical(lks_log(total) + (peak - values[label]));
  });
}

void backward(Stream& stream, lks_type /*type*/, Pointer dlogits, Pointer logits, Pointer labels,
              int64_t rows, int64_t classes, double scale) {
  for_rows(stream, labels, rows, classes, [&](int64_t row, int64_t label) {
    float* gradient = dlogits.as<float>() + row * classes;
    const float total = normalizer_of(logits.as<float>() + row * classes, classes, gradient).total;
    const auto factor = static_cast<float>(scale);
    const float at_label = (gradient[label] / total - 1) * factor;
    for (int64_t i = 0; i < classes; ++i)
      gradient[i] = plugin::canonical(gradient[i] / total * factor);
    gradient[label] = plugin::canonical(at_label);
  });
}

OperationList list() {
  static constexpr std::array kList{
      operation<forward>(LKS_OP_SOFTMAX_CROSS_ENTROPY, kF32),
      operation<backward>(LKS_OP_SOFTMAX_CROSS_ENTROPY_BACKWARD, kF32),
  };
  return kList;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

OperationList loss_operations(Isa isa) { return LOCKSTEP_CPU_VERSION(list, isa)(); }

}  // namespace lockstep::cpu
#endif
