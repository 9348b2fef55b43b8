// A model whose gradients and optimisers are another library's. It may change at any time.
#pragma once

#include <lockstep/detail/audit.hpp>
#include <lockstep/detail/record.hpp>
#include <lockstep/detail/resuming.hpp>
#include <lockstep/detail/step_engine.hpp>
#include <lockstep/model.hpp>

namespace lockstep::detail {

// In training its Outputs need no losses, since it writes a shard's totals itself.
class AutogradModel : public Model {
 public:
  // Begins a sum of the parameters that are trained now. `last_shard` is this rank's, or -1.
  // Each shard's gradients go to the record and the audit, where there is one.
  [[nodiscard]] virtual StepEngine& begin_sum(const std::shared_ptr<ControlChannel>& control,
                                              std::int64_t step, int last_shard,
                                              const std::shared_ptr<Record>& record,
                                              const std::shared_ptr<Audit>& audit) = 0;

  // Adds the gradient of `factor` times the shard's weight times its loss to that sum.
  virtual void add_shard(const Outputs& outputs, double factor) = 0;

  // All ranks call this together, after the sum. What else they share in a step, they share now.
  virtual void end_sum() = 0;

  // The optimisers get these, until an empty set takes them away again.
  virtual void set_gradients(const Parameters& gradients) = 0;
  virtual void update() = 0;

  // Of the losses that add_shard has had.
  [[nodiscard]] virtual std::optional<StepAndShard> first_loss_not_finite() const = 0;

  // Whether each such parameter has a NaN. Lockstep cannot compute with those that are not aligned.
  [[nodiscard]] virtual std::map<std::string, bool> not_finite(const Parameters& some) const = 0;

  // Saved parameters under this model's names, which its library's wrappers change.
  [[nodiscard]] virtual Parameters renamed(const Parameters& saved) const = 0;

 private:
  void backward(const Outputs& /*outputs*/, double /*factor*/,
                Gradients& /*gradients*/) const final {
    throw Error(ErrorCode::unsupported, "this model has no backward of its own");
  }
};

}  // namespace lockstep::detail
