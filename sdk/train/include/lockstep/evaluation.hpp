// Measures a model on a dataset.
#pragma once

#include <cstdint>
#include <optional>

#include <lockstep/communicator.hpp>
#include <lockstep/model.hpp>

namespace lockstep {

// How samples are grouped. Both numbers affect the bits of a result; the number of ranks does not.
struct Batching {
  std::int64_t batch = 128;  // Samples in a step, over all ranks.
  int shards = 4;            // The most ranks that the job may ever have.
};

struct Evaluation {
  std::int64_t samples = 0;
  double loss = 0;                 // The mean.
  std::optional<double> accuracy;  // If the model makes predictions.
};

// Called by all ranks together, which get the same result. Each sample counts exactly once.
[[nodiscard]] Evaluation evaluate(const Communicator& world, const Model& model,
                                  const Dataset& data, const Batching& batching = {});

}  // namespace lockstep
