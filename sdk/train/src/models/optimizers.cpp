#include <limits>

#include <lockstep/creation.hpp>
#include <lockstep/optimizers.hpp>

#include "checks.hpp"

namespace lockstep {
namespace {

// State starts as zeros, at the parameter's first step.
const Tensor& started(State& state, const Tensor& parameter) {
  if (state.is_null()) state = zeros(parameter.runtime(), parameter.shape(), parameter.type());
  return state.as<Tensor>();
}

}  // namespace

Optimizer::Optimizer(std::string kind, double rate, std::optional<Parameters> parameters)
    : kind_(std::move(kind)), parameters_(std::move(parameters)) {
  set_rate(rate);
}

void Optimizer::set_rate(double rate) {
  detail::check_range(kind_, "rate", rate, 0, std::numeric_limits<float>::max());
  rate_ = rate;
}

void Optimizer::step(const std::string& name, const Tensor& parameter, const Tensor& gradient) {
  update(name, parameter, gradient, states_[name]);
}

State Optimizer::state_of(const std::string& name) const {
  const auto found = states_.find(name);
  return found != states_.end() ? found->second : State();
}

State Optimizer::save() const {
  return {{"kind", kind_}, {"rate", rate_}, {"parameters", states_}};
}

void Optimizer::load(const State& saved) {
  if (const auto& kind = saved.at("kind").as<std::string>(); kind != kind_)
    throw Error(ErrorCode::invalid_setting,
                fmt::format("the optimiser is {}, but the saved one is {}", kind_, kind));
  set_rate(saved.at("rate").as<double>());
  states_ = saved.at("parameters").as<State::Map>();
}

void Sgd::update(const std::string& /*name*/, const Tensor& parameter, const Tensor& gradient,
                 State& state) {
  options_.lr = rate();
  sgd_step(parameter, started(state["velocity"], parameter), gradient, options_);
}

void AdamW::update(const std::string& /*name*/, const Tensor& parameter, const Tensor& gradient,
                   State& state) {
  options_.lr = rate();
  const std::int64_t steps = state.is_null() ? 1 : state.at("steps").as<std::int64_t>() + 1;
  state["steps"] = steps;
  adamw_step(parameter, started(state["first_moment"], parameter),
             started(state["second_moment"], parameter), gradient, steps, options_);
}

}  // namespace lockstep
