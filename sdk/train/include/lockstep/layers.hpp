// The parts that a network is built from.
//
// Thread safety: threads may share a layer, each with its own Pass and Gradients. Sequential::add
// needs it alone.
#pragma once

#include <any>
#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/model.hpp>

namespace lockstep {

namespace detail {
class BatchedPass;
}  // namespace detail

// A layer keeps nothing of a pass, since several shards go through it: what its backward pass
// needs, its forward pass puts in `saved`.
class Layer {
 public:
  virtual ~Layer() = default;

  [[nodiscard]] virtual Parameters parameters() const { return {}; }

  // x has one row for each sample.
  [[nodiscard]] virtual Tensor forward(const Tensor& x, Pass& pass, std::any& saved) const = 0;

  // Adds its parameters' gradients. Returns the gradient of x, unless that is not needed.
  [[nodiscard]] virtual Tensor backward(const Tensor& dy, const std::any& saved,
                                        Gradients& gradients, bool needs_dx) const = 0;
};

// y = x weight^T + bias, with NAME.weight[outputs, inputs] and NAME.bias[outputs]. Both start
// uniform within 1 / sqrt(inputs), as the Env's seed and their names decide.
class Linear final : public Layer {
 public:
  Linear(const Runtime& runtime, const std::string& name, std::int64_t inputs,
         std::int64_t outputs);

  [[nodiscard]] Parameters parameters() const override;
  [[nodiscard]] Tensor forward(const Tensor& x, Pass& pass, std::any& saved) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const std::any& saved, Gradients& gradients,
                                bool needs_dx) const override;

 private:
  friend class detail::BatchedPass;

  std::string weight_name_;
  std::string bias_name_;
  Tensor weight_;
  Tensor bias_;
};

class ReLU final : public Layer {
 public:
  [[nodiscard]] Tensor forward(const Tensor& x, Pass& pass, std::any& saved) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const std::any& saved, Gradients& gradients,
                                bool needs_dx) const override;
};

// Does nothing unless the mode is train.
class Dropout final : public Layer {
 public:
  explicit Dropout(double probability);

  [[nodiscard]] Tensor forward(const Tensor& x, Pass& pass, std::any& saved) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const std::any& saved, Gradients& gradients,
                                bool needs_dx) const override;

 private:
  friend class detail::BatchedPass;

  double probability_;
};

class Sequential final : public Layer {
 public:
  template <std::derived_from<Layer>... Layers>
  explicit Sequential(Layers... layers) {
    (add(std::move(layers)), ...);
  }

  template <std::derived_from<Layer> Next>
  void add(Next layer) {
    append(std::make_shared<const Next>(std::move(layer)));
  }

  [[nodiscard]] Parameters parameters() const override { return parameters_; }
  [[nodiscard]] Tensor forward(const Tensor& x, Pass& pass, std::any& saved) const override;
  [[nodiscard]] Tensor backward(const Tensor& dy, const std::any& saved, Gradients& gradients,
                                bool needs_dx) const override;

 private:
  friend class detail::BatchedPass;

  void append(std::shared_ptr<const Layer> layer);

  std::vector<std::shared_ptr<const Layer>> layers_;
  std::size_t fixed_layers_ = 0;  // How many come before the first parameter.
  Parameters parameters_;
};

// A network whose outputs are the logits of classes, with cross-entropy as its loss. The targets
// are i64 labels, and so are its predictions.
class Classifier final : public Model {
 public:
  explicit Classifier(Sequential network) : network_(std::move(network)) {}

  [[nodiscard]] Parameters parameters() const override { return network_.parameters(); }
  [[nodiscard]] Outputs forward(const Batch& batch, Pass& pass) const override;
  void backward(const Outputs& outputs, double factor, Gradients& gradients) const override;

 private:
  friend class detail::BatchedPass;

  Sequential network_;
};

}  // namespace lockstep
