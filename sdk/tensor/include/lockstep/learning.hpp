// The operations of neural networks and their optimisers, in f32. Those marked so take f64 too.
//
// Thread safety: any thread may call these outside an instruction, but a RandomStream serves one
// thread at a time. A wrong call throws, and submits nothing.
#pragma once

#include <cstdint>

#include <lockstep/random.hpp>
#include <lockstep/tensor.hpp>

namespace lockstep {

// Adds bias[columns] along the last axis of x. Also f64; y may be x.
Tensor add_bias(const Tensor& x, const Tensor& bias, Into y = {});

// Also f64; the result may be an input. The backward pass takes the output of the forward one.
Tensor relu(const Tensor& x, Into y = {});
Tensor relu_backward(const Tensor& dy, const Tensor& y, Into dx = {});

// The loss of each row of logits[rows, classes], for i64 labels[rows]; and the gradient of
// `factor` times their sum. A label out of range fails the instruction.
Tensor softmax_cross_entropy(const Tensor& logits, const Tensor& labels, Into losses = {});
Tensor softmax_cross_entropy_backward(const Tensor& logits, const Tensor& labels, double factor,
                                      Into dlogits = {});

// Sets each element to 0 with this probability, and divides the others by 1 - probability; y may
// be x. The backward pass is the same call on the gradient, with a copy of the stream as it was.
Tensor dropout(const Tensor& x, double probability, RandomStream& random, Into y = {});

struct SgdOptions {
  union {
    double lr = 0.01;
    double rate;  // The same, by another name.
  };
  double momentum = 0;
  double weight_decay = 0;
};

// The velocity starts as zeros.
void sgd_step(const Tensor& weight, const Tensor& velocity, const Tensor& gradient,
              const SgdOptions& options);

struct AdamWOptions {
  union {
    double lr = 1e-3;
    double rate;  // The same, by another name.
  };
  double beta1 = 0.9;
  double beta2 = 0.999;
  union {
    double eps = 1e-8;
    double epsilon;  // The same, by another name.
  };
  double weight_decay = 0.01;
};

// Both moments start as zeros, and steps count from 1.
void adamw_step(const Tensor& weight, const Tensor& first_moment, const Tensor& second_moment,
                const Tensor& gradient, std::int64_t step, const AdamWOptions& options);

}  // namespace lockstep
