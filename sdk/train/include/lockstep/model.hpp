// What the trainer needs of a model.
//
// Thread safety: a model is called by one thread at a time: the one that trains or evaluates.
#pragma once

#include <any>
#include <cstdint>
#include <optional>

#include <lockstep/dataset.hpp>
#include <lockstep/parameters.hpp>
#include <lockstep/random.hpp>
#include <lockstep/state.hpp>

namespace lockstep {

enum class Mode : std::uint8_t { train, validate, test, predict };

// One shard's way through a model.
struct Pass {
  Mode mode;
  RandomStream random;         // It follows from the seed, the batch and the shard. Use no other.
  Type precision = Type::f32;  // What the inputs of a matmul should be cast to.
  int shard = 0;               // Its number in the batch. Every batch has a shard 0.
  std::int64_t samples = 0;    // In the shard.
};

struct Outputs {
  Tensor losses;         // f32, one for each sample. Only training needs them.
  Tensor predictions{};  // One row for each sample. Only predicting needs them.
  std::any saved{};      // What backward, or a metric, needs.

  // How many things the shard's loss is a mean over, if those are not its samples: its tokens, say.
  // `losses` may then be that one mean. A shard of weight 0 adds nothing, even if its loss is NaN.
  std::optional<double> weight{};
};

// A model keeps no state of a shard, and knows nothing of ranks. No shard that it gets is empty.
class Model {
 public:
  virtual ~Model() = default;

  [[nodiscard]] virtual Parameters parameters() const = 0;
  [[nodiscard]] virtual Outputs forward(const Batch& batch, Pass& pass) const = 0;

  // Adds the gradients of `factor` times the sum of the losses.
  virtual void backward(const Outputs& outputs, double factor, Gradients& gradients) const = 0;

  // All ranks call this together at the end of each step, after its update. It is the place to
  // change what is not learnt by gradients, such as running statistics.
  virtual void end_step() {}

  // What a checkpoint should hold besides the parameters. It must be the same on every rank.
  [[nodiscard]] virtual State save() const { return {}; }
  virtual void load(const State& /*saved*/) {}
};

}  // namespace lockstep
