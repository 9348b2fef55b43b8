// Softmax cross-entropy and its gradient.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/loss.cpp"
#include <hwy/foreach_target.h>
// Highway wants foreach_target.h first.
#include <hwy/contrib/math/math-inl.h>

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// The sum of exp(logit - peak) over a row, and that peak. If `terms` is given, it gets the terms.
struct Normalizer {
  float peak;
  double sum;
};

Normalizer normalizer_of(const float* logits, int64_t classes, float* terms) {
  constexpr int64_t kBatch = 256;
  constexpr float kUnderflow = -200;  // Its exponential is 0, and unlike -infinity in Exp's range.
  const hn::CappedTag<float, 16> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));

  Normalizer result{*std::max_element(logits, logits + classes), 0};
  bool undefined = false;
  std::array<float, kBatch> batch;
  for (int64_t start = 0; start < classes; start += kBatch) {
    const int64_t size = std::min(kBatch, classes - start);
    for (int64_t i = 0; i < size; ++i) {
      const float shifted = logits[start + i] - result.peak;
      undefined |= std::isnan(shifted);
      batch[i] = shifted > kUnderflow ? shifted : kUnderflow;
    }
    std::fill(batch.data() + size, batch.data() + (size + lanes - 1) / lanes * lanes, kUnderflow);
    for (int64_t i = 0; i < size; i += lanes)
      hn::StoreU(hn::Exp(d, hn::LoadU(d, &batch[i])), d, &batch[i]);
    for (int64_t i = 0; i < size; ++i) result.sum += batch[i];
    if (terms != nullptr) std::copy_n(batch.data(), size, terms + start);
  }
  if (undefined) result.sum = std::numeric_limits<double>::quiet_NaN();
  return result;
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
    const auto [peak, sum] = normalizer_of(values, classes, nullptr);
    losses.as<float>()[row] =
        static_cast<float>(std::log(sum) + (static_cast<double>(peak) - values[label]));
  });
}

void backward(Stream& stream, lks_type /*type*/, Pointer dlogits, Pointer logits, Pointer labels,
              int64_t rows, int64_t classes, double scale) {
  for_rows(stream, labels, rows, classes, [&](int64_t row, int64_t label) {
    float* gradient = dlogits.as<float>() + row * classes;
    const double sum = normalizer_of(logits.as<float>() + row * classes, classes, gradient).sum;
    const double at_label = (gradient[label] / sum - 1) * scale;
    const auto factor = static_cast<float>(scale / sum);
    for (int64_t i = 0; i < classes; ++i) gradient[i] *= factor;
    gradient[label] = static_cast<float>(at_label);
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

HWY_EXPORT(list);

OperationList loss_operations() { return HWY_DYNAMIC_DISPATCH(list)(); }

}  // namespace lockstep::cpu
#endif
