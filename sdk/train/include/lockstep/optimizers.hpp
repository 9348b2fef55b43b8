// How gradients change parameters.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include <lockstep/learning.hpp>

namespace lockstep {

class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Takes one step for one parameter. Every rank gets the same calls, with the same gradients.
  virtual void step(const std::string& name, const Tensor& parameter, const Tensor& gradient) = 0;
};

class Sgd final : public Optimizer {
 public:
  explicit Sgd(const SgdOptions& options) : options_(options) {}

  void step(const std::string& name, const Tensor& parameter, const Tensor& gradient) override;

 private:
  SgdOptions options_;
  std::map<std::string, Tensor> velocities_;
};

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const AdamWOptions& options) : options_(options) {}

  void step(const std::string& name, const Tensor& parameter, const Tensor& gradient) override;

 private:
  struct State {
    Tensor first_moment;
    Tensor second_moment;
    std::int64_t steps = 0;
  };

  AdamWOptions options_;
  std::map<std::string, State> states_;
};

}  // namespace lockstep
