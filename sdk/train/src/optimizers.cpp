#include <lockstep/creation.hpp>
#include <lockstep/optimizers.hpp>

namespace lockstep {
namespace {

// State starts as zeros, at the parameter's first step.
const Tensor& started(Tensor& state, const Tensor& parameter) {
  if (!state) state = zeros(parameter.runtime(), parameter.shape(), parameter.type());
  return state;
}

}  // namespace

void Sgd::step(const std::string& name, const Tensor& parameter, const Tensor& gradient) {
  sgd_step(parameter, started(velocities_[name], parameter), gradient, options_);
}

void AdamW::step(const std::string& name, const Tensor& parameter, const Tensor& gradient) {
  State& state = states_[name];
  adamw_step(parameter, started(state.first_moment, parameter),
             started(state.second_moment, parameter), gradient, state.steps + 1, options_);
  ++state.steps;
}

}  // namespace lockstep
