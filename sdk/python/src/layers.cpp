// The layers and the optimisers.
#include <lockstep/creation.hpp>
#include <lockstep/layers.hpp>
#include <lockstep/optimizers.hpp>

#include "environment.hpp"
#include "errors.hpp"
#include "module.hpp"
#include "random.hpp"

namespace lockstep::python {
namespace {

struct Saved {
  std::any value;
  const Layer* layer;
};

// Outside a trainer, a layer predicts.
std::pair<Tensor, Saved> forward(const Layer& layer, const Tensor& x) {
  Pass outside{Mode::predict, RandomStream(0, "unused")};
  Saved saved{{}, &layer};
  Tensor y =
      layer.forward(x, InPass::current() != nullptr ? *InPass::current() : outside, saved.value);
  return {std::move(y), std::move(saved)};
}

std::optional<Tensor> backward(const Layer& layer, const Tensor& dy, const Saved& saved,
                               Gradients& gradients, bool needs_dx) {
  if (saved.layer != &layer) refuse("backward: `saved` comes from another layer's forward");
  const Tensor dx = layer.backward(dy, saved.value, gradients, needs_dx);
  return needs_dx ? std::optional(dx) : std::nullopt;
}

template <class... Kinds>
void add_to(Sequential& network, nb::handle layer) {
  if (!(nb::isinstance<Kinds>(layer) || ...))
    throw nb::type_error(("Sequential takes layers, not " + kind_of(layer)).c_str());
  ((nb::isinstance<Kinds>(layer) ? network.add(nb::cast<Kinds>(layer)) : void()), ...);
}

void bind_optimizers(nb::module_& module) {
  using Subset = std::optional<Parameters>;
  nb::class_<Optimizer>(module, "Optimizer", "How gradients change parameters.")
      .def_prop_rw("lr", &Optimizer::lr, &Optimizer::set_lr)
      .def_prop_rw("rate", &Optimizer::lr, &Optimizer::set_lr, "The same as `lr`.");
  const auto make_sgd = [](Sgd* self, double lr, double momentum, double decay,
                           const Subset& parameters) {
    new (self) Sgd({.lr = lr, .momentum = momentum, .weight_decay = decay}, parameters);
  };
  nb::class_<Sgd, Optimizer>(module, "Sgd", "It is for all parameters, unless it is given some.")
      .def("__init__", make_sgd, "lr"_a = SgdOptions().lr, nb::kw_only(), "momentum"_a = 0.0,
           "weight_decay"_a = 0.0, "parameters"_a = nb::none())
      .def("__init__", make_sgd, nb::kw_only(), "rate"_a, "momentum"_a = 0.0,
           "weight_decay"_a = 0.0, "parameters"_a = nb::none());
  const AdamWOptions usual;
  const auto make_adamw = [](AdamW* self, double lr, double beta1, double beta2, double eps,
                             double decay, const Subset& parameters) {
    new (self) AdamW({.lr = lr, .beta1 = beta1, .beta2 = beta2, .eps = eps, .weight_decay = decay},
                     parameters);
  };
  nb::class_<AdamW, Optimizer>(module, "AdamW",
                               "It is for all parameters, unless it is given some.")
      .def(
          "__init__",
          [=](AdamW* self, double lr, std::pair<double, double> betas, double eps, double decay,
              const Subset& parameters) {
            make_adamw(self, lr, betas.first, betas.second, eps, decay, parameters);
          },
          "lr"_a = usual.lr, nb::kw_only(), "betas"_a = std::pair(usual.beta1, usual.beta2),
          "eps"_a = usual.eps, "weight_decay"_a = usual.weight_decay, "parameters"_a = nb::none())
      .def("__init__", make_adamw, "rate"_a = usual.lr, nb::kw_only(), "beta1"_a = usual.beta1,
           "beta2"_a = usual.beta2, "epsilon"_a = usual.eps, "weight_decay"_a = usual.weight_decay,
           "parameters"_a = nb::none());
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::class_<Gradients>(module, "Gradients", "One shard's gradients, for the length of `backward`.")
      .def(
          "add",
          [](Gradients& self, const std::string& name, const Tensor& term) {
            self.add(name, [&](const Tensor& sum) { copy(term, into(sum)); });
          },
          "name"_a, "term"_a, Unlock(), "Adds one term to a parameter's gradient.");
  const nb::class_<Saved> saved(module, "Saved", "What a layer's backward pass needs.");

  nb::class_<Layer>(module, "Layer", "A part of a network. It keeps nothing of a pass.")
      .def("parameters", &Layer::parameters)
      .def("forward", forward, "x"_a, Unlock(), "The output, and what `backward` needs.")
      .def(
          "__call__", [](const Layer& self, const Tensor& x) { return forward(self, x).first; },
          "x"_a, Unlock(), "The output alone.")
      .def("backward", backward, "dy"_a, "saved"_a, "gradients"_a, "needs_dx"_a = true, Unlock(),
           "Adds its parameters' gradients, and returns that of x if it is needed.");
  nb::class_<Linear, Layer>(module, "Linear", "Has NAME.weight[outputs, inputs] and NAME.bias.")
      .def(
          "__init__",
          [](Linear* self, const std::string& name, std::int64_t inputs, std::int64_t outputs) {
            new (self) Linear(runtime(), name, inputs, outputs);
          },
          "name"_a, "inputs"_a, "outputs"_a, Unlock());
  nb::class_<ReLU, Layer>(module, "ReLU").def(nb::init<>());
  nb::class_<Dropout, Layer>(module, "Dropout", "It does nothing outside a training step.")
      .def(nb::init<double>(), "probability"_a);
  nb::class_<Sequential, Layer>(module, "Sequential")
      .def(
          "__init__",
          [](Sequential* self, const nb::args& layers) {
            Sequential network;
            for (const nb::handle layer : layers)
              add_to<Linear, ReLU, Dropout, Sequential>(network, layer);
            new (self) Sequential(std::move(network));
          },
          nb::sig("def __init__(self, *layers: Layer) -> None"));
  bind_optimizers(module);
}

}  // namespace lockstep::python
