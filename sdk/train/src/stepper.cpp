#include "stepper.hpp"

#include <algorithm>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/detail/backend.hpp>

#include "checks.hpp"
#include "parameter_sets.hpp"
#include "passes.hpp"

namespace lockstep::detail {

Stepper::Stepper(Communicator world, const Model& model, const Optimizers& given,
                 const TrainOptions& options, std::int64_t batch)
    : parameters(model.parameters()),
      scaler(options.scaler.value_or(ScalerOptions{.enabled = options.precision == Type::f16})),
      world_(std::move(world)),
      model_(model),
      shards_(options.shards),
      held_(world_.shards_held(shards_)),
      precision_(options.precision),
      accumulate_(options.accumulate),
      nominal_batch_(batch) {
  for (Optimizer& optimizer : given) optimizers.push_back(&optimizer);
  assign_parameters();
  for (std::int64_t shard = held_.begin; shard < held_.end; ++shard) {
    terms_.emplace_back(parameters);
    losses_.push_back(empty(world_.runtime(), {}));
  }
}

void Stepper::assign_parameters() {
  if (optimizers.empty()) refuse("Trainer", "it needs an optimiser");
  for (Optimizer* optimizer : optimizers) {
    for (const auto& [name, tensor] : optimizer->parameters().value_or(parameters)) {
      const auto own = parameters.find(name);
      if (own == parameters.end() || own->second.buffer() != tensor.buffer())
        refuse("Trainer", "an optimiser has \"{}\", which is no parameter of the model", name);
      if (!owners_.emplace(name, optimizer).second)
        refuse("Trainer", "two optimisers have \"{}\". Give each the parameters that it is for.",
               name);
    }
  }
}

void Stepper::begin(const GlobalBatch& batch, std::int64_t step) {
  step_ = step;
  samples_ = batch.size;
  for (std::int64_t i = 0; i < held_.size(); ++i) {
    terms_[i].clear();
    if (std::ranges::count(batch.shards, held_.begin + i, &Shard::number) == 0) fill(losses_[i], 0);
  }
}

Outputs Stepper::forward(const Shard& shard) const {
  const TracedPhase phase(world_.runtime(), "forward");
  return detail::forward(model_, shard, Mode::train, step_, precision_);
}

void Stepper::backward(const Shard& shard, const Outputs& outputs) {
  const TracedPhase phase(world_.runtime(), "backward");
  // How many samples an accumulation will have is not known yet. prepare_update corrects the guess.
  const double expected =
      accumulate_ == 1 ? static_cast<double>(samples_)
                       : static_cast<double>(accumulate_) * static_cast<double>(nominal_batch_);
  lockstep::sum(outputs.losses, into(losses_.at(shard.number - held_.begin)));
  model_.backward(outputs, scaler.scale() / expected, terms_.at(shard.number - held_.begin));
}

Tensor Stepper::sum() {
  const TracedPhase phase(world_.runtime(), "sum");
  std::vector<Tensor> held(terms_.size());
  for (const auto& [name, optimizer] : owners_) {
    for (std::size_t i = 0; i < held.size(); ++i) held[i] = terms_[i].of(name);
    gradients[name] = world_.shard_sum(held, shards_, into(held.front()));
  }
  return world_.shard_sum(losses_, shards_);
}

void Stepper::accumulate() {
  for (const auto& [name, gradient] : gradients) {
    Tensor& total = accumulator_[name];
    if (pending_steps_ > 0) {
      add(total, gradient, into(total));
    } else {
      total = copy(gradient, total ? into(total) : Into());
    }
  }
  ++pending_steps_;
  pending_samples_ += samples_;
}

bool Stepper::prepare_update() {
  const double correction = accumulate_ == 1 ? 1
                                             : static_cast<double>(accumulate_) *
                                                   static_cast<double>(nominal_batch_) /
                                                   static_cast<double>(pending_samples_ + samples_);
  for (const auto& [name, gradient] : gradients) {
    if (pending_steps_ > 0) add(accumulator_.at(name), gradient, into(gradient));
    if (correction != 1) scale(gradient, correction, into(gradient));
  }
  is_finite_ = scaler.unscale(gradients);
  return is_finite_;
}

void Stepper::update() {
  for (const auto& [name, optimizer] : owners_) {
    if (is_finite_) optimizer->step(name, parameters.at(name), gradients.at(name));
  }
  scaler.update(is_finite_);
  pending_steps_ = pending_samples_ = 0;
}

void Stepper::wait() const {
  for (const auto& [name, gradient] : gradients) gradient.wait();
}

State Stepper::save() const {
  State saved{{"model", parameters},
              {"scaler", scaler.save()},
              {"accumulated",
               {{"steps", pending_steps_},
                {"samples", pending_samples_},
                {"gradients", pending_steps_ > 0 ? accumulator_ : Parameters()}}}};
  for (const Optimizer* optimizer : optimizers) saved["optimizers"].push_back(optimizer->save());
  return saved;
}

void Stepper::load(const State& saved) {
  const auto& states = saved.at("optimizers").as<State::List>();
  if (states.size() != optimizers.size())
    throw Error(ErrorCode::invalid_setting,
                fmt::format("the job has {} optimisers, but the checkpoint has {}",
                            optimizers.size(), states.size()));
  const Parameters values = tensors_in(saved.at("model"));
  check_fit(parameters, values);
  for (std::size_t i = 0; i < states.size(); ++i) optimizers[i]->load(states[i]);
  assign(parameters, values);

  scaler.load(saved.at("scaler"));
  const State& accumulated = saved.at("accumulated");
  pending_steps_ = accumulated.at("steps").as<std::int64_t>();
  pending_samples_ = accumulated.at("samples").as<std::int64_t>();
  accumulator_ = tensors_in(accumulated.at("gradients"));
  if (pending_steps_ == 0) return;

  // The job may have changed which parameters it trains, or whether it scales its loss.
  const double change = scaler.scale() / saved.at("scaler").at("scale").as<double>();
  for (const auto& [name, optimizer] : owners_) {
    Tensor& total = accumulator_[name];
    if (!total)
      total = zeros(world_.runtime(), parameters.at(name).shape(), parameters.at(name).type());
    if (change != 1) scale(total, change, into(total));
  }
}

}  // namespace lockstep::detail
