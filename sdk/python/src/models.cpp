// Models, optimisers and metrics that Python implements, and evaluation.
#include <lockstep/detail/autograd_model.hpp>
#include <lockstep/evaluation.hpp>
#include <lockstep/layers.hpp>
#include <lockstep/optimizers.hpp>

#include "bridges.hpp"
#include "random.hpp"
#include "states.hpp"
#include "world.hpp"

namespace lockstep::python {
namespace {

template <class Base>
class Bridge : public Base {
 public:
  Bridge(nb::handle model, Parameters parameters)
      : model_(model), parameters_(std::move(parameters)) {}

  [[nodiscard]] Parameters parameters() const override { return parameters_; }

  [[nodiscard]] Outputs forward(const Batch& batch, Pass& pass) const override {
    const InPass scope(pass);
    const Locked gil;
    return outputs_from(call_method(model_, "forward", batch_in_python(batch), pass));
  }

  void end_step() override {
    const Locked gil;
    call_method(model_, "end_step");
  }

  [[nodiscard]] State save() const override {
    const Locked gil;
    return state_of(call_method(model_, "save"));
  }

  void load(const State& saved) override {
    const Locked gil;
    call_method(model_, "load", value_of(saved));
  }

 protected:
  nb::handle model_;

 private:
  Parameters parameters_;
};

class ModelBridge final : public Bridge<Model> {
 public:
  using Bridge::Bridge;

  void backward(const Outputs& outputs, double factor, Gradients& gradients) const override {
    const Locked gil;
    // Python may keep the object, but can use it only during the call.
    const nb::object lent = nb::cast(&gradients, nb::rv_policy::reference);
    const auto take_back = [](PyObject* object) { nb::inst_set_state(object, false, false); };
    const std::unique_ptr<PyObject, decltype(take_back)> borrowed(lent.ptr());
    nb::inst_set_state(lent, true, false);
    call_method(model_, "backward", outputs_in_python(outputs), factor, lent);
  }
};

class AutogradBridge final : public Bridge<detail::AutogradModel> {
 public:
  using Bridge::Bridge;

  // The Python object keeps the engine until the next call.
  [[nodiscard]] detail::StepEngine& begin_sum(
      const std::shared_ptr<detail::ControlChannel>& control, std::int64_t step, int last_shard,
      const std::shared_ptr<detail::Record>& record,
      const std::shared_ptr<detail::Audit>& audit) override {
    const Locked gil;
    const nb::object shared = nb::cast(control);
    return nb::cast<detail::StepEngine&>(call_method(model_, "begin_sum", shared, step, last_shard,
                                                     nb::cast(record), nb::cast(audit)));
  }

  void add_shard(const Outputs& outputs, double factor) override {
    const Locked gil;
    call_method(model_, "add_shard", outputs_in_python(outputs), factor);
  }

  void end_sum() override {
    const Locked gil;
    call_method(model_, "end_sum");
  }

  void set_gradients(const Parameters& gradients) override {
    const Locked gil;
    call_method(model_, "set_gradients", gradients);
  }

  void update() override {
    const Locked gil;
    call_method(model_, "update");
  }

  [[nodiscard]] std::optional<detail::StepAndShard> first_loss_not_finite() const override {
    const Locked gil;
    return nb::cast<std::optional<detail::StepAndShard>>(
        call_method(model_, "first_loss_not_finite"));
  }

  [[nodiscard]] std::map<std::string, bool> not_finite(const Parameters& some) const override {
    const Locked gil;
    return nb::cast<std::map<std::string, bool>>(call_method(model_, "not_finite", some));
  }

  [[nodiscard]] Parameters renamed(const Parameters& saved) const override {
    const Locked gil;
    return nb::cast<Parameters>(call_method(model_, "renamed", saved));
  }
};

// For one whose AutogradModel makes it step. The trainer sets its rate, saves it and loads it.
class OptimizerBridge final : public Optimizer {
 public:
  OptimizerBridge(nb::handle optimizer, std::string kind, double rate, const Parameters& parameters)
      : Optimizer(std::move(kind), rate, parameters), optimizer_(optimizer) {}

  [[nodiscard]] State save() const override {
    State saved = Optimizer::save();
    const Locked gil;
    saved["own"] = python::state_of(call_method(optimizer_, "save"));
    return saved;
  }

  void load(const State& saved) override {
    Optimizer::load(saved);
    const Locked gil;
    call_method(optimizer_, "load", value_of(saved.at("own")));
  }

 private:
  void update(const std::string& /*name*/, const Tensor& /*parameter*/, const Tensor& /*gradient*/,
              State& /*state*/) override {
    throw Error(ErrorCode::unsupported, "this optimiser steps all its parameters at once");
  }

  nb::handle optimizer_;
};

class MetricBridge final : public Metric {
 public:
  explicit MetricBridge(nb::handle metric) : metric_(metric) {}

  [[nodiscard]] State reset(const Runtime& /*runtime*/) const override {
    const Locked gil;
    return state_of(call_method(metric_, "reset"));
  }

  void update(State& tally, const Shard& shard, const Outputs& outputs) const override {
    const Locked gil;
    tally = state_of(call_method(metric_, "update", value_of(tally), batch_in_python(shard.batch),
                                 outputs_in_python(outputs)));
  }

  void merge(State& tally, const State& later) const override {
    const Locked gil;
    tally = state_of(call_method(metric_, "merge", value_of(tally), value_of(later)));
  }

  [[nodiscard]] Metrics compute(const State& tally) const override {
    const Locked gil;
    return nb::cast<Metrics>(call_method(metric_, "compute", value_of(tally)));
  }

 private:
  nb::handle metric_;
};

}  // namespace

void bind_models(nb::module_& module) {
  nb::enum_<Mode>(module, "Mode")
      .value("train", Mode::train)
      .value("validate", Mode::validate)
      .value("test", Mode::test)
      .value("predict", Mode::predict);
  nb::class_<Pass>(module, "Pass")
      .def_ro("mode", &Pass::mode)
      .def_prop_ro("random", [](const Pass& pass) { return pass.random; })
      .def_ro("precision", &Pass::precision)
      .def_ro("shard", &Pass::shard)
      .def_ro("samples", &Pass::samples);

  nb::class_<Model>(module, "NativeModel").def("parameters", &Model::parameters);
  nb::class_<ModelBridge, Model>(module, "ModelBridge").def(nb::init<nb::handle, Parameters>());
  nb::class_<AutogradBridge, Model>(module, "AutogradBridge")
      .def(nb::init<nb::handle, Parameters>());
  nb::class_<Classifier, Model>(module, "Classifier",
                                "A network of logits, with cross-entropy for i64 labels.")
      .def(nb::init<Sequential>(), "network"_a);
  nb::class_<OptimizerBridge, Optimizer>(module, "OptimizerBridge")
      .def(nb::init<nb::handle, std::string, double, const Parameters&>());

  nb::class_<Evaluator>(module, "NativeEvaluator")
      .def("__init__", [](Evaluator* self, const DataLoader& data, const std::string& name,
                          Mode mode, const nb::list& metrics) {
        new (self) Evaluator{data, name, mode};
        for (const nb::handle metric : metrics)
          self->metrics.push_back(std::make_shared<MetricBridge>(metric));
      });
  nb::class_<Evaluation>(module, "Evaluation", "It is the same on all ranks.")
      .def_ro("samples", &Evaluation::samples)
      .def_ro("metrics", &Evaluation::metrics)
      .def_prop_ro(
          "predictions",
          [](const Evaluation& self) {
            return self.predictions ? std::optional(self.predictions) : std::nullopt;
          },
          "In the mode predict: a row for each sample, by rising index.");
  module.def(
      "evaluate",
      [](const Model& model, const Evaluator& evaluator, int shards, Type precision) {
        return evaluate(world(), model, evaluator, {shards, precision});
      },
      Unlock());
}

}  // namespace lockstep::python
