// The trainer and its options, which lockstep.Trainer wraps.
#include <lockstep/trainer.hpp>

#include "bridges.hpp"
#include "callbacks.hpp"
#include "states.hpp"
#include "world.hpp"

namespace lockstep::python {
namespace {

void bind_options(nb::module_& module) {
  const CheckpointOptions usual;
  nb::class_<CheckpointOptions>(module, "Checkpoints", "Where and when a trainer saves.")
      .def(
          "__init__",
          [](CheckpointOptions* self, const std::filesystem::path& folder, std::int64_t steps,
             std::int64_t epochs, std::int64_t last, std::int64_t best, const Monitor* monitor,
             bool on_exception) {
            new (self) CheckpointOptions{
                folder,      steps, epochs, last, best, monitor != nullptr ? *monitor : Monitor(),
                on_exception};
          },
          "folder"_a, nb::kw_only(), "every_steps"_a = usual.every_steps,
          "every_epochs"_a = usual.every_epochs, "keep_last"_a = usual.keep_last,
          "keep_best"_a = usual.keep_best, "monitor"_a = nb::none(),
          "on_exception"_a = usual.on_exception)
      .def_ro("_folder", &CheckpointOptions::folder)
      .def_prop_ro(
          "_values",
          [](const CheckpointOptions& self) {
            return value_of({{"keep_last", self.keep_last},
                             {"every_steps", self.every_steps},
                             {"every_epochs", self.every_epochs},
                             {"keep_best", self.keep_best},
                             {"on_exception", self.on_exception}});
          },
          nb::sig("def _values(self) -> dict[str, int]"));

  nb::enum_<ProgressStyle>(module, "ProgressStyle")
      .value("auto", ProgressStyle::automatic)
      .value("bar", ProgressStyle::bar)
      .value("log", ProgressStyle::log)
      .value("json", ProgressStyle::json)
      .value("none", ProgressStyle::none);
  nb::class_<TrainOptions>(module, "TrainOptions")
      .def(nb::init<>())
      .def_rw("epochs", &TrainOptions::epochs)
      .def_rw("max_steps", &TrainOptions::max_steps)
      .def_rw("shards", &TrainOptions::shards)
      .def_rw("accumulate", &TrainOptions::accumulate)
      .def_rw("precision", &TrainOptions::precision)
      .def_rw("evaluate_every", &TrainOptions::evaluate_every)
      .def_rw("sanity_batches", &TrainOptions::sanity_batches)
      .def_rw("checkpoints", &TrainOptions::checkpoints)
      .def_rw("progress", &TrainOptions::progress)
      .def("add_evaluator",
           [](TrainOptions& self, const Evaluator& more) { self.validation.push_back(more); })
      .def("add_callback", [](TrainOptions& self, Callback& borrowed) {
        self.callbacks.emplace_back(&borrowed, [](Callback*) {});
      });
}

void bind_state(nb::module_& module) {
  nb::class_<TrainState> states(module, "TrainState",
                                "How far a trainer has come, in what is finished since the start.");
  using Counter = std::int64_t TrainState::*;
  for (const auto& [name, counter] : std::initializer_list<std::pair<const char*, Counter>>{
           {"epochs", &TrainState::epochs},
           {"steps", &TrainState::steps},
           {"samples", &TrainState::samples},
           {"updates", &TrainState::updates},
           {"skipped_updates", &TrainState::skipped_updates},
           {"steps_in_epoch", &TrainState::steps_in_epoch},
           {"steps_per_epoch", &TrainState::steps_per_epoch},
           {"resumed_from_step", &TrainState::resumed_from_step},
           {"evaluated", &TrainState::evaluated}})
    states.def_ro(name, counter);
  states.def_ro("metrics", &TrainState::metrics, "The latest of each, and train_loss.")
      .def_ro("epoch_seconds", &TrainState::epoch_seconds)
      .def_ro("has_overflowed", &TrainState::has_overflowed)
      .def_prop_ro(
          "loss",
          [](const TrainState& self) {
            return self.loss ? std::optional(self.loss) : std::nullopt;
          },
          "The mean of the latest batch. Reading its value waits for the device.")
      .def_prop_ro(
          "outcome",
          [](const TrainState& self) -> std::optional<std::string_view> {
            constexpr std::array kNames{"finished", "suspended", "failed"};
            if (self.outcome == TrainOutcome::none) return std::nullopt;
            return kNames.at(static_cast<std::size_t>(self.outcome) - 1);
          },
          "None, and from train_end on finished, suspended or failed.");
}

}  // namespace

void bind_trainer(nb::module_& module) {
  bind_models(module);
  bind_callbacks(module);
  bind_options(module);
  bind_state(module);
  nb::class_<Trainer>(module, "NativeTrainer")
      .def(
          "__init__",
          [](Trainer* self, Model& model, const std::vector<Optimizer*>& given,
             const DataLoader& data, const TrainOptions& options) {
            Optimizers optimizers{};
            for (Optimizer* optimizer : given) optimizers.emplace_back(*optimizer);
            new (self) Trainer(world(), model, optimizers, data, options);
          },
          Unlock())
      .def("on",
           [](Trainer& self, const std::string& name, nb::handle given) {
             Hook hook = hook_of(given);
             self.on(hook.event, name, std::move(hook.function), std::move(hook.filter));
           })
      .def("fit", &Trainer::fit, Unlock())
      .def("enter_collective", detail::enter_collective, Unlock())
      .def("stop", &Trainer::stop)
      .def("suspend", &Trainer::suspend)
      .def("request_checkpoint", &Trainer::request_checkpoint)
      .def("state", &Trainer::state, nb::rv_policy::copy)
      .def("calls", [](const Trainer& self,
                       std::size_t event) { return self.calls(all_train_events()[event]); })
      .def("planned_steps", &Trainer::planned_steps)
      .def("gradients", &Trainer::gradients, nb::rv_policy::copy)
      .def("evaluate", &Trainer::evaluate, Unlock())
      .def("save_model", &Trainer::save_model, Unlock())
      .def("load_model", nb::overload_cast<const std::filesystem::path&>(&Trainer::load_model),
           Unlock());
}

}  // namespace lockstep::python
