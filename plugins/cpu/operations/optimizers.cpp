// The steps of the optimisers, each in one pass over its tensors.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operations/optimizers.cpp"
#include <hwy/foreach_target.h>

#include "operations/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

template <class Vector>
HWY_INLINE Vector times(float factor, Vector vector) {
  return hn::Mul(hn::Set(hn::DFromV<Vector>(), factor), vector);
}

float single(double value) { return static_cast<float>(value); }

void sgd(Stream& stream, lks_type /*type*/, Pointer weights, Pointer velocities, Pointer gradients,
         int64_t count, double rate, double momentum, double decay) {
  spread_lanes<float>(stream, count, [=](auto d, int64_t i) {
    const auto weight = hn::LoadU(d, weights.as<float>() + i);
    auto gradient = hn::LoadU(d, gradients.as<float>() + i);
    if (single(decay) != 0) gradient = hn::Add(gradient, times(single(decay), weight));
    const auto velocity =
        hn::Add(times(single(momentum), hn::LoadU(d, velocities.as<float>() + i)), gradient);
    store_result(velocity, d, velocities.as<float>() + i);
    store_result(hn::Sub(weight, times(single(rate), velocity)), d, weights.as<float>() + i);
  });
}

void adamw(Stream& stream, lks_type /*type*/, Pointer weights, Pointer firsts, Pointer seconds,
           Pointer gradients, int64_t count, double beta1, double beta2, double keep, double step,
           double correction, double epsilon) {
  spread_lanes<float>(stream, count, [=](auto d, int64_t i) {
    const auto blend = [&](double beta, Pointer average, auto value) {
      const auto result = hn::Add(times(single(beta), hn::LoadU(d, average.as<float>() + i)),
                                  times(single(1 - beta), value));
      store_result(result, d, average.as<float>() + i);
      return result;
    };
    const auto gradient = hn::LoadU(d, gradients.as<float>() + i);
    const auto first = blend(beta1, firsts, gradient);
    const auto second = blend(beta2, seconds, hn::Mul(gradient, gradient));
    const auto divisor = hn::Add(hn::Div(hn::Sqrt(second), hn::Set(d, single(correction))),
                                 hn::Set(d, single(epsilon)));
    const auto kept = times(single(keep), hn::LoadU(d, weights.as<float>() + i));
    store_result(hn::Sub(kept, times(single(step), hn::Div(first, divisor))), d,
                 weights.as<float>() + i);
  });
}

OperationList list() {
  static constexpr std::array kList{operation<sgd>(LKS_OP_SGD, kF32),
                                    operation<adamw>(LKS_OP_ADAMW, kF32)};
  return kList;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

OperationList optimizer_operations(Isa isa) { return LOCKSTEP_CPU_VERSION(list, isa)(); }

}  // namespace lockstep::cpu
#endif
