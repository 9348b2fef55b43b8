// The steps of the optimisers, each in one pass over its tensors.
#include <cmath>

#include "kernels/launch.cuh"

namespace lockstep::gpu {
namespace {

struct Average {
  float keep;
  float take;

  [[nodiscard]] __device__ float updated(float average, float value) const {
    return keep * average + take * value;
  }
};

__global__ void sgd_kernel(float* weights, float* velocities, const float* gradients, int64_t count,
                           float rate, float momentum, float decay) {
  for_each_index(count, [&](int64_t i) {
    const float weight = weights[i];
    const float gradient = decay != 0 ? gradients[i] + decay * weight : gradients[i];
    const float velocity = momentum * velocities[i] + gradient;
    velocities[i] = canonical(velocity);
    weights[i] = canonical(weight - rate * velocity);
  });
}

__global__ void adamw_kernel(float* weights, float* firsts, float* seconds, const float* gradients,
                             int64_t count, Average mean, Average square, float keep, float step,
                             float correction, float epsilon) {
  for_each_index(count, [&](int64_t i) {
    const float gradient = gradients[i];
    const float first = mean.updated(firsts[i], gradient);
    const float second = square.updated(seconds[i], gradient * gradient);
    weights[i] =
        canonical(weights[i] * keep - step * (first / (sqrtf(second) / correction + epsilon)));
    firsts[i] = canonical(first);
    seconds[i] = canonical(second);
  });
}

float single(double value) { return static_cast<float>(value); }

void sgd(Stream& stream, lks_type /*type*/, Pointer weights, Pointer velocities, Pointer gradients,
         int64_t count, double rate, double momentum, double decay) {
  launch<sgd_kernel>(stream, count, weights, velocities, gradients, count, single(rate),
                     single(momentum), single(decay));
}

void adamw(Stream& stream, lks_type /*type*/, Pointer weights, Pointer firsts, Pointer seconds,
           Pointer gradients, int64_t count, double beta1, double beta2, double keep, double step,
           double correction, double epsilon) {
  const auto with = [](double beta) { return Average{single(beta), single(1 - beta)}; };
  launch<adamw_kernel>(stream, count, weights, firsts, seconds, gradients, count, with(beta1),
                       with(beta2), single(keep), single(step), single(correction),
                       single(epsilon));
}

}  // namespace

OperationList optimizer_operations() {
  static constexpr std::array kList{operation<sgd>(LKS_OP_SGD, kF32),
                                    operation<adamw>(LKS_OP_ADAMW, kF32)};
  return kList;
}

}  // namespace lockstep::gpu
