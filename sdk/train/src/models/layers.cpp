#include <cmath>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/layers.hpp>
#include <lockstep/learning.hpp>

#include "checks.hpp"

namespace lockstep {

namespace {

// The inputs of a Linear's product, in the precision of the pass.
struct Operands {
  Tensor x;
  Tensor weight;
};

Tensor in_type(const Tensor& x, Type type) { return x.type() == type ? x : cast(x, type); }

}  // namespace

Linear::Linear(const Runtime& runtime, const std::string& name, std::int64_t inputs,
               std::int64_t outputs)
    : weight_name_(name + ".weight"), bias_name_(name + ".bias") {
  if (inputs < 1 || outputs < 1) {
    detail::refuse("Linear", "\"{}\" has {} inputs and {} outputs, but needs at least one of each",
                   name, inputs, outputs);
  }
  const double bound = 1 / std::sqrt(static_cast<double>(inputs));
  const auto draw = [&](const std::string& purpose, const Shape& shape) {
    Tensor values = empty(runtime, shape);
    RandomStream random = RandomStream(runtime.settings().seed, "weights").derive(purpose);
    fill_uniform(values, random, -bound, bound);
    return values;
  };
  weight_ = draw(weight_name_, {outputs, inputs});
  bias_ = draw(bias_name_, {outputs});
}

Parameters Linear::parameters() const { return {{weight_name_, weight_}, {bias_name_, bias_}}; }

Tensor Linear::forward(const Tensor& x, Pass& pass, std::any& saved) const {
  if (x.shape().axes() != 2 || x.shape()[1] != weight_.shape()[1]) {
    detail::refuse("Linear", "the input {} does not fit {}, which is {}", describe(x), weight_name_,
                   describe(weight_));
  }
  const auto& operands = saved.emplace<Operands>(
      Operands{in_type(x, pass.precision), in_type(weight_, pass.precision)});
  const Tensor y = matmul(operands.x, operands.weight, Transpose::b);
  return add_bias(y, bias_, into(y));
}

Tensor Linear::backward(const Tensor& dy, const std::any& saved, Gradients& gradients,
                        bool needs_dx) const {
  const auto& operands = std::any_cast<const Operands&>(saved);
  const Tensor narrow = in_type(dy, operands.x.type());
  if (gradients.entry(bias_name_).is_trained)
    gradients.add(bias_name_, [&](const Tensor& term) { sum(dy, 0, into(term)); });
  if (gradients.entry(weight_name_).is_trained)
    gradients.add(weight_name_, [&](const Tensor& term) {
      matmul(narrow, operands.x, Transpose::a, into(term));
    });
  return needs_dx ? matmul(narrow, operands.weight) : Tensor();
}

Tensor ReLU::forward(const Tensor& x, Pass& /*pass*/, std::any& saved) const {
  return saved.emplace<Tensor>(relu(x));
}

Tensor ReLU::backward(const Tensor& dy, const std::any& saved, Gradients& /*gradients*/,
                      bool /*needs_dx*/) const {
  return relu_backward(dy, std::any_cast<const Tensor&>(saved));
}

Dropout::Dropout(double probability) : probability_(probability) {
  detail::check_range("Dropout", "the probability", probability, 0, 1);
}

Tensor Dropout::forward(const Tensor& x, Pass& pass, std::any& saved) const {
  if (pass.mode != Mode::train || probability_ == 0) return x;
  saved = pass.random;
  return dropout(x, probability_, pass.random);
}

Tensor Dropout::backward(const Tensor& dy, const std::any& saved, Gradients& /*gradients*/,
                         bool /*needs_dx*/) const {
  if (!saved.has_value()) return dy;
  auto random = std::any_cast<RandomStream>(saved);
  return dropout(dy, probability_, random);
}

void Sequential::append(std::shared_ptr<const Layer> layer) {
  merge(parameters_, layer->parameters());
  layers_.push_back(std::move(layer));
  if (parameters_.empty()) fixed_layers_ = layers_.size();
}

Tensor Sequential::forward(const Tensor& x, Pass& pass, std::any& saved) const {
  auto& each = saved.emplace<std::vector<std::any>>(layers_.size());
  Tensor y = x;
  for (std::size_t i = 0; i < layers_.size(); ++i) y = layers_[i]->forward(y, pass, each[i]);
  return y;
}

Tensor Sequential::backward(const Tensor& dy, const std::any& saved, Gradients& gradients,
                            bool needs_dx) const {
  const auto& each = std::any_cast<const std::vector<std::any>&>(saved);
  const std::size_t first = needs_dx ? 0 : fixed_layers_;
  Tensor dx = dy;
  for (std::size_t i = layers_.size(); i-- > first;)
    dx = layers_[i]->backward(dx, each[i], gradients, needs_dx || i > first);
  return dx;
}

}  // namespace lockstep
