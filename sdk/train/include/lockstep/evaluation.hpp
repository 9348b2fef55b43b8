// Measures a model on a dataset, or gathers its predictions.
//
// Thread safety: one call at a time for a communicator. It calls the model and the metrics on the
// caller's thread.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <lockstep/metrics.hpp>

namespace lockstep {

struct Evaluation {
  std::int64_t samples = 0;
  Metrics metrics{};
  Tensor predictions{};  // In the mode predict: a row for each sample, by rising index.
};

// What to measure.
struct Evaluator {
  DataLoader data;
  std::string name{};  // Unless it is empty, each metric is called NAME/METRIC.
  Mode mode = Mode::validate;

  // Besides "loss". With none, there is "accuracy" where the model predicts i64 labels.
  std::vector<std::shared_ptr<const Metric>> metrics{};
};

struct EvaluationOptions {
  int shards = 4;
  Type precision = Type::f32;
  union {
    std::int64_t max_batches = kNoLimit;
    std::int64_t most_batches;  // The same, by another name.
  };
};

// All ranks call this together, and get the same result. Each sample counts exactly once.
[[nodiscard]] Evaluation evaluate(const Communicator& world, const Model& model,
                                  const Evaluator& evaluator,
                                  const EvaluationOptions& options = {});

}  // namespace lockstep
