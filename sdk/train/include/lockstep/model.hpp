// What the trainer needs of a model.
#pragma once

#include <any>
#include <cstdint>

#include <lockstep/dataset.hpp>
#include <lockstep/parameters.hpp>
#include <lockstep/random.hpp>

namespace lockstep {

enum class Mode : std::uint8_t { train, validate };

// One shard's way through a model.
struct Pass {
  Mode mode;
  RandomStream random;  // It follows from the seed, the batch and the shard. Use no other.
};

struct Outputs {
  Tensor losses;         // f32, one for each sample.
  Tensor predictions{};  // If set in validation: i64, to be compared with the targets.
  std::any saved{};      // What backward needs.
};

// A model keeps no state of a shard, and knows nothing of ranks. No shard that it gets is empty.
class Model {
 public:
  virtual ~Model() = default;

  [[nodiscard]] virtual Parameters parameters() const = 0;
  [[nodiscard]] virtual Outputs forward(const Batch& batch, Pass& pass) const = 0;

  // Adds the gradients of `factor` times the sum of the losses.
  virtual void backward(const Outputs& outputs, double factor, Gradients& gradients) const = 0;
};

}  // namespace lockstep
