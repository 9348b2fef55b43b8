// The arithmetic of a step, from the shards of a batch to new parameters.
//
// Until accumulate() or update(), a step changes nothing that a checkpoint holds.
#pragma once

#include <lockstep/trainer.hpp>

namespace lockstep::detail {

class Stepper {
 public:
  Stepper(Communicator world, const Model& model, const Optimizers& given,
          const TrainOptions& options, std::int64_t batch);

  void begin(const GlobalBatch& batch, std::int64_t step);
  [[nodiscard]] Outputs forward(const Shard& shard) const;
  void backward(const Shard& shard, const Outputs& outputs);

  // Sums over all shards. Returns the sum of the losses.
  [[nodiscard]] Tensor sum();

  [[nodiscard]] bool is_update_due() const { return pending_steps_ + 1 >= accumulate_; }
  void accumulate();

  // Makes `gradients` the unscaled mean since the last update. False if they have overflowed.
  [[nodiscard]] bool prepare_update();

  // After an overflow, this changes only the scaler.
  void update();

  // Throws what has gone wrong in computing the gradients.
  void wait() const;

  [[nodiscard]] State save() const;
  void load(const State& saved);

  const Parameters parameters;
  std::vector<Optimizer*> optimizers;
  GradientScaler scaler;
  Parameters gradients;  // Of the parameters that have an optimiser.

 private:
  void assign_parameters();

  const Communicator world_;
  const Model& model_;
  const int shards_;
  const Range held_;
  const Type precision_;
  const std::int64_t accumulate_;
  const std::int64_t nominal_batch_;
  std::map<std::string, Optimizer*> owners_;

  // One for each shard held.
  std::vector<Gradients> terms_;
  std::vector<Tensor> losses_;

  std::int64_t step_ = 0;
  std::int64_t samples_ = 0;
  bool is_finite_ = true;

  // What earlier batches have left for the next update.
  Parameters accumulator_;
  std::int64_t pending_steps_ = 0;
  std::int64_t pending_samples_ = 0;
};

}  // namespace lockstep::detail
