#include <cmath>

#include <lockstep/learning.hpp>

#include "checks.hpp"
#include "standard.hpp"

namespace lockstep {

using detail::check_alike;
using detail::check_range;
using detail::Definition;
using detail::kInPlace;
using detail::refuse;
using detail::result_like;
using detail::standard;

namespace {

constexpr Definition kAddBias{LKS_OP_ADD_BIAS};
constexpr Definition kRelu{LKS_OP_RELU};
constexpr Definition kReluBackward{LKS_OP_RELU_BACKWARD};
constexpr Definition kLoss{LKS_OP_SOFTMAX_CROSS_ENTROPY};
constexpr Definition kLossBackward{LKS_OP_SOFTMAX_CROSS_ENTROPY_BACKWARD};
constexpr Definition kDropout{LKS_OP_DROPOUT};
constexpr Definition kSgd{LKS_OP_SGD};
constexpr Definition kAdamW{LKS_OP_ADAMW};

void check_labels(std::string_view call, const Tensor& logits, const Tensor& labels) {
  if (logits.shape().axes() == 2 && labels.shape() == Shape{logits.shape()[0]} &&
      labels.type() == Type::i64)
    return;
  refuse(call, "it needs logits[rows, classes] and i64 labels[rows], not {} and {}",
         describe(logits), describe(labels));
}

void check_beta(std::string_view name, double beta) {
  if (beta >= 0 && beta < 1) return;
  refuse("adamw_step", "{} is {}, but must be at least 0 and below 1", name, beta);
}

// std::pow may differ from one processor to another.
double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 != 0 ? base : 1;
  return result;
}

}  // namespace

Tensor add_bias(const Tensor& x, const Tensor& bias, Into y) {
  if (x.shape().axes() == 0 || bias.shape() != Shape{x.shape()[-1]} || bias.type() != x.type()) {
    refuse("add_bias", "the bias {} does not match the last axis and the type of {}",
           describe(bias), describe(x));
  }
  Tensor out = result_like("add_bias", y, x);
  standard<kAddBias>(x)(x.type(), {out, x, bias, x.shape().without(-1).elements(), bias.elements()},
                        kInPlace);
  return out;
}

Tensor relu(const Tensor& x, Into y) {
  Tensor out = result_like("relu", y, x);
  standard<kRelu>(x)(x.type(), {out, x, x.elements()}, kInPlace);
  return out;
}

Tensor relu_backward(const Tensor& dy, const Tensor& y, Into dx) {
  check_alike("relu_backward", dy, y);
  Tensor out = result_like("relu_backward", dx, dy);
  standard<kReluBackward>(dy)(dy.type(), {out, dy, y, dy.elements()}, kInPlace);
  return out;
}

Tensor softmax_cross_entropy(const Tensor& logits, const Tensor& labels, Into losses) {
  constexpr std::string_view kCall = "softmax_cross_entropy";
  check_labels(kCall, logits, labels);
  Tensor out = detail::result(kCall, losses, logits, labels.shape(), logits.type());
  standard<kLoss>(logits)(logits.type(),
                          {out, logits, labels, logits.shape()[0], logits.shape()[1]});
  return out;
}

Tensor softmax_cross_entropy_backward(const Tensor& logits, const Tensor& labels, double factor,
                                      Into dlogits) {
  constexpr std::string_view kCall = "softmax_cross_entropy_backward";
  check_labels(kCall, logits, labels);
  Tensor out = result_like(kCall, dlogits, logits);
  standard<kLossBackward>(logits)(
      logits.type(), {out, logits, labels, logits.shape()[0], logits.shape()[1], factor});
  return out;
}

Tensor dropout(const Tensor& x, double probability, RandomStream& random, Into y) {
  check_range("dropout", "the probability", probability, 0, 1);
  Tensor out = result_like("dropout", y, x);
  const auto [key, stream, counter] = random.position();
  standard<kDropout>(x)(x.type(), {out, x, x.elements(), probability, key, stream, counter},
                        kInPlace);
  static_cast<void>(random.take(x.elements()));
  return out;
}

void sgd_step(const Tensor& weight, const Tensor& velocity, const Tensor& gradient,
              const SgdOptions& options) {
  constexpr std::string_view kCall = "sgd_step";
  check_alike(kCall, weight, velocity);
  check_alike(kCall, weight, gradient);
  check_range(kCall, "rate", options.lr, 0, detail::kLargestFloat);
  check_range(kCall, "momentum", options.momentum, 0, 1);
  check_range(kCall, "weight_decay", options.weight_decay, 0, detail::kLargestFloat);
  standard<kSgd>(weight)(weight.type(), {weight, velocity, gradient, weight.elements(), options.lr,
                                         options.momentum, options.weight_decay});
}

void adamw_step(const Tensor& weight, const Tensor& first_moment, const Tensor& second_moment,
                const Tensor& gradient, std::int64_t step, const AdamWOptions& options) {
  constexpr std::string_view kCall = "adamw_step";
  for (const Tensor* other : {&first_moment, &second_moment, &gradient})
    check_alike(kCall, weight, *other);
  if (step < 1) refuse(kCall, "step is {}, but steps count from 1", step);
  check_range(kCall, "rate", options.lr, 0, detail::kLargestFloat);
  check_range(kCall, "epsilon", options.eps, 0, detail::kLargestFloat);
  check_range(kCall, "weight_decay", options.weight_decay, 0, detail::kLargestFloat);
  check_beta("beta1", options.beta1);
  check_beta("beta2", options.beta2);
  const auto filled = [&](double beta) { return 1 - power(beta, step); };
  standard<kAdamW>(weight)(
      weight.type(),
      {weight, first_moment, second_moment, gradient, weight.elements(), options.beta1,
       options.beta2, 1 - options.lr * options.weight_decay, options.lr / filled(options.beta1),
       std::sqrt(filled(options.beta2)), options.eps});
}

}  // namespace lockstep
