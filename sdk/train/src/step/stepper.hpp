// The arithmetic of a step, from the shards of a batch to new parameters.
//
// Until accumulate() or update(), a step changes nothing that a checkpoint holds.
#pragma once

#include <lockstep/detail/autograd_model.hpp>
#include <lockstep/trainer.hpp>

#include "models/batched_pass.hpp"
#include "step/loss_history.hpp"

namespace lockstep::detail {

class Stepper {
 public:
  Stepper(std::shared_ptr<ControlChannel> control, Model& model, const Optimizers& given,
          const TrainOptions& options, std::int64_t batch);

  // All ranks call this together, once for each step.
  void open_step(std::int64_t step);

  // From here to sum, a step may be repeated, and on other ranks than before.
  void begin(const GlobalBatch& batch);
  [[nodiscard]] Outputs forward(const Shard& shard) const;
  void backward(const Shard& shard, const Outputs& outputs);

  // Whether the model's shards can go through it at once. If so, this does what the two above would
  // for each, unless it returns false.
  [[nodiscard]] bool batches_shards() const { return batched_.has_value(); }
  [[nodiscard]] bool forward_and_backward(std::span<const Shard> shards);

  // Whether a step runs no code of the user's in the model or the optimisers.
  [[nodiscard]] bool is_built_in() const;

  // Sums over all shards, and returns what any rank has asked.
  [[nodiscard]] Requests sum(const Requests& own);

  // Once that sum counts.
  void keep_sum();

  // From then until the next begin: Σ weight · loss, and Σ weight.
  [[nodiscard]] const Tensor& totals() const { return engine_->totals(engine_->result()); }

  [[nodiscard]] bool is_update_due() const { return pending_steps_ + 1 >= accumulate_; }
  void accumulate();

  // Makes `gradients` the unscaled mean since the last update. False if they have overflowed.
  [[nodiscard]] bool prepare_update();

  // After an overflow, this changes only the scaler.
  void update();
  void drop_gradients();

  // Throws what has gone wrong in computing the gradients.
  void wait() const;

  // Of this rank's shards, in a job with checkpoints. It waits.
  [[nodiscard]] std::optional<StepAndShard> first_loss_not_finite() const;

  // As the function in parameter_sets.hpp, for some of the parameters.
  [[nodiscard]] std::map<std::string, bool> not_finite(const Parameters& some) const;

  // At the end of a step.
  void record_step() const;

  // Those that the latest step has trained.
  [[nodiscard]] Parameters trained() const;

  // Saved parameters, under the model's names.
  [[nodiscard]] Parameters renamed(const Parameters& saved) const;

  [[nodiscard]] State save() const;
  void load(const State& saved);

  const Parameters parameters;
  std::vector<Optimizer*> optimizers;
  GradientScaler scaler;
  Parameters gradients;            // Of the parameters that are trained.
  std::shared_ptr<Record> record;  // Or null, like the next.
  std::shared_ptr<Audit> audit;

 private:
  void assign_parameters();
  void make_engine();
  void audit_copy(const Outputs& outputs, double factor);
  void record_weights(const Parameters& some) const;
  [[nodiscard]] Gradients& terms_in(int partial);
  void add_subtree(const BatchedPass::Result& result, std::span<const Shard> shards,
                   std::int64_t first_row);
  [[nodiscard]] Tensor weight_since_update() const;

  const Communicator world_;
  const std::shared_ptr<ControlChannel> control_;
  const Model& model_;
  AutogradModel* const autograd_;  // The same model, or null.
  const Type precision_;
  const std::int64_t accumulate_;
  const double nominal_weight_;  // Of an update.
  const int shards_;
  std::map<std::string, Optimizer*> owners_;
  std::optional<BatchedPass> batched_;
  std::optional<LossHistory> history_;

  std::optional<StepEngine> own_engine_;  // Unless the model brings one.
  StepEngine* engine_ = nullptr;
  bool adds_subtrees_ = false;
  int generation_ = 0;              // Of the engine.
  std::map<int, Gradients> terms_;  // By partial sum.

  std::int64_t step_ = 0;
  std::int64_t samples_ = 0;
  double divisor_ = 1;
  bool is_finite_ = true;

  // What earlier batches have left for the next update.
  Parameters accumulator_;
  std::int64_t pending_steps_ = 0;
  std::int64_t pending_samples_ = 0;
  Tensor pending_weight_;  // f64. Null while it is the number of samples.
};

}  // namespace lockstep::detail
