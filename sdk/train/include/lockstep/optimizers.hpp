// How gradients change parameters.
//
// Thread safety: an optimiser serves one thread at a time.
#pragma once

#include <optional>
#include <string>

#include <lockstep/learning.hpp>
#include <lockstep/parameters.hpp>
#include <lockstep/state.hpp>

namespace lockstep {

// It keeps each parameter's state, so a new kind needs only `update` to be checkpointed.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // The learning rate. Setting one that is negative or not finite throws.
  [[nodiscard]] double lr() const noexcept { return rate_; }
  void set_lr(double lr) { set_rate(lr); }

  // The same, by other names.
  [[nodiscard]] double rate() const noexcept { return rate_; }
  void set_rate(double rate);

  // Those that a trainer gives it. With none, that is all of the model's.
  [[nodiscard]] const std::optional<Parameters>& parameters() const noexcept { return parameters_; }

  // Takes one step for one parameter. Every rank gets the same calls, with the same gradients.
  void step(const std::string& name, const Tensor& parameter, const Tensor& gradient);

  // Such as {"velocity": tensor}. Null before the parameter's first step.
  [[nodiscard]] State state_of(const std::string& name) const;

  // The kind, the rate, and each parameter's state. Neither call copies tensors: State::to does.
  // One with more state than that adds it to what these give and take.
  [[nodiscard]] virtual State save() const;
  virtual void load(const State& saved);

 protected:
  Optimizer(std::string kind, double rate, std::optional<Parameters> parameters = {});

  // `state` is this parameter's, and null at first.
  virtual void update(const std::string& name, const Tensor& parameter, const Tensor& gradient,
                      State& state) = 0;

 private:
  std::string kind_;
  double rate_ = 0;
  std::optional<Parameters> parameters_;
  State::Map states_;
};

class Sgd final : public Optimizer {
 public:
  explicit Sgd(const SgdOptions& options, std::optional<Parameters> parameters = {})
      : Optimizer("sgd", options.lr, std::move(parameters)), options_(options) {}

 private:
  void update(const std::string& name, const Tensor& parameter, const Tensor& gradient,
              State& state) override;

  SgdOptions options_;
};

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const AdamWOptions& options, std::optional<Parameters> parameters = {})
      : Optimizer("adamw", options.lr, std::move(parameters)), options_(options) {}

 private:
  void update(const std::string& name, const Tensor& parameter, const Tensor& gradient,
              State& state) override;

  AdamWOptions options_;
};

}  // namespace lockstep
