#include <lockstep/arithmetic.hpp>
#include <lockstep/layers.hpp>
#include <lockstep/learning.hpp>

namespace lockstep {
namespace {

struct Saved {
  Tensor logits;
  Tensor labels;
  std::any network;
};

}  // namespace

Outputs Classifier::forward(const Batch& batch, Pass& pass) const {
  Outputs outputs;
  auto& saved = outputs.saved.emplace<Saved>();
  saved.labels = batch.targets;
  saved.logits = network_.forward(batch.inputs, pass, saved.network);
  if (pass.mode != Mode::predict)
    outputs.losses = softmax_cross_entropy(saved.logits, saved.labels);
  if (pass.mode != Mode::train) outputs.predictions = argmax(saved.logits, 1);
  return outputs;
}

void Classifier::backward(const Outputs& outputs, double factor, Gradients& gradients) const {
  const auto& saved = std::any_cast<const Saved&>(outputs.saved);
  const Tensor dlogits = softmax_cross_entropy_backward(saved.logits, saved.labels, factor);
  static_cast<void>(network_.backward(dlogits, saved.network, gradients, false));
}

}  // namespace lockstep
