// Callbacks that act on evaluations. Those with a monitor need the trainer to have validation.
//
// Thread safety: each callback serves one trainer, which calls it on its own caller's thread.
#pragma once

#include <lockstep/callback.hpp>

namespace lockstep {

// Stops the job after `patience` evaluations in a row with no better metric.
[[nodiscard]] std::shared_ptr<Callback> early_stopping(Monitor monitor, std::int64_t patience);

// Keeps a copy of the best parameters so far, and loads it when training has finished.
[[nodiscard]] std::shared_ptr<Callback> load_best_model(Monitor monitor);

// Calls the function after each evaluation with a better metric than any before.
[[nodiscard]] std::shared_ptr<Callback> on_better_metric(Monitor monitor, TrainFunction function,
                                                         std::string name = "on_better_metric");

// Runs one more evaluator, which needs a name, and adds its results to the trainer's metrics. By
// default it runs before each of the trainer's own evaluations or, with none, after each epoch.
[[nodiscard]] std::shared_ptr<Callback> extra_evaluation(Evaluator evaluator,
                                                         std::optional<TrainEvent> event = {},
                                                         TrainFilter filter = {});

}  // namespace lockstep
