#include "step/stepper.hpp"

#include <algorithm>
#include <ranges>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/digest.hpp>
#include <lockstep/detail/shard_products.hpp>
#include <lockstep/detail/transaction.hpp>

#include "checks.hpp"
#include "models/parameter_sets.hpp"
#include "models/passes.hpp"

namespace lockstep::detail {

Stepper::Stepper(std::shared_ptr<ControlChannel> control, Model& model, const Optimizers& given,
                 const TrainOptions& options, std::int64_t batch)
    : parameters(model.parameters()),
      scaler(options.scaler.value_or(ScalerOptions{.enabled = options.precision == Type::f16})),
      world_(control->world()),
      control_(std::move(control)),
      model_(model),
      autograd_(dynamic_cast<AutogradModel*>(&model)),
      precision_(options.precision),
      accumulate_(options.accumulate),
      nominal_weight_(static_cast<double>(options.accumulate) * static_cast<double>(batch)),
      shards_(options.shards) {
  std::ignore = world_.shards_held(options.shards);
  for (Optimizer& optimizer : given) optimizers.push_back(&optimizer);
  assign_parameters();
  const auto names = std::views::keys(parameters);
  record = Record::open(world_, {names.begin(), names.end()}, options.shards);
  audit = Audit::open(world_, options.shards);
  if (autograd_ != nullptr) return;
  if (!options.checkpoints.folder.empty()) history_.emplace(world_.runtime(), options.shards);
  if (precision_ == Type::f32) batched_ = BatchedPass::of(model);
  // All ranks must have the same engine, even if their options give them another arithmetic.
  adds_subtrees_ = batches_shards();
  if (!keeps_arithmetic(world_.runtime()) || record) batched_.reset();
  make_engine();
}

void Stepper::make_engine() {
  std::vector<ParameterLayout> layout;  // Layers are mostly named in the order of the forward pass.
  for (const auto& [name, optimizer] : owners_ | std::views::reverse)
    layout.push_back({name, parameters.at(name).shape(), parameters.at(name).type()});
  terms_.clear();
  generation_ = generation_of(world_);
  engine_ =
      &own_engine_.emplace(control_, std::move(layout),
                           StepEngine::Options{.shards = shards_, .adds_subtrees = adds_subtrees_});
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

void Stepper::open_step(std::int64_t step) {
  step_ = step;
  if (!record) return;
  if (!record->has_started()) {
    record_weights(parameters);
    record->start(step);
  }
  record->begin_step();
}

void Stepper::begin(const GlobalBatch& batch) {
  samples_ = batch.size;
  for (const Shard& shard : batch.shards) {
    if (record) record->note_data(shard.number, shard.batch);
  }
  if (audit) audit->begin(step_);
  if (autograd_ != nullptr) {
    engine_ = nullptr;  // The model may drop it.
    engine_ = &autograd_->begin_sum(
        control_, step_, batch.shards.empty() ? -1 : batch.shards.back().number, record, audit);
  } else {
    if (generation_ != generation_of(world_)) make_engine();
    engine_->begin();
  }
  // The weight of an update is not known yet. prepare_update corrects the guess.
  if (pending_steps_ == 0)
    divisor_ = engine_->divisor(accumulate_ == 1 ? static_cast<double>(samples_) : nominal_weight_);
}

void Stepper::record_weights(const Parameters& some) const {
  if (!record->needs_weights()) return;
  for (const auto& [name, parameter] : some) record->note_weight(name, digest_of_tensor(parameter));
}

void Stepper::record_step() const {
  if (!record) return;
  record_weights(trained());
  record->end_step(step_);
}

Outputs Stepper::forward(const Shard& shard) const {
  const TracedPhase phase(world_.runtime(), "forward");
  return detail::forward(model_, shard, Mode::train, step_, precision_);
}

// The model writes straight into the partial sum, unless the types differ.
Gradients& Stepper::terms_in(int partial) {
  const auto [entry, is_new] = terms_.try_emplace(partial, parameters);
  if (!is_new) return entry->second;
  for (auto& [name, term] : entry->second.entries_) term.is_trained = owners_.contains(name);
  for (std::size_t i = 0; const ParameterLayout& parameter : engine_->parameters()) {
    const Tensor& place = engine_->gradient(partial, i++);
    if (place.type() == parameter.type) entry->second.entry(parameter.name).sum = place;
  }
  return entry->second;
}

void Stepper::backward(const Shard& shard, const Outputs& outputs) {
  const TracedPhase phase(world_.runtime(), "backward");
  const double factor = scaler.scale() / divisor_;
  if (autograd_ != nullptr) return autograd_->add_shard(outputs, factor);

  check_losses(outputs, shard, true);
  const auto count = static_cast<double>(outputs.losses.elements());
  const double weight = outputs.weight.value_or(count);
  if (outputs.weight) engine_->note_weight();
  const bool is_copy = audit && audit->open_shard(shard.number);
  if (weight == 0) return;
  if (is_copy) return audit_copy(outputs, factor * (weight / count));
  if (history_) history_->note({shard.number, shard.number + 1}, outputs.losses);
  const int partial = engine_->open(shard.number).partial;
  const Tensor& totals = engine_->totals(partial);
  const Tensor loss = totals[0];
  lockstep::sum(loss.type() == Type::f32 ? outputs.losses : cast(outputs.losses, loss.type()),
                into(loss));
  if (weight != count) scale(loss, weight / count, into(loss));
  fill(totals[1], weight);

  Gradients& terms = terms_in(partial);
  terms.clear();
  model_.backward(outputs, factor * (weight / count), terms);
  for (std::size_t i = 0; const ParameterLayout& parameter : engine_->parameters()) {
    const Tensor& term = terms.of(parameter.name);
    const Tensor& place = engine_->gradient(partial, i++);
    if (place.type() != term.type()) cast(term, place.type(), into(place));
    if (record) record->note_gradient(shard.number, parameter.name, digest_of_tensor(term));
    if (audit && audit->is_noting()) audit->note(parameter.name, digest_of_tensor(term));
  }
}

void Stepper::audit_copy(const Outputs& outputs, double factor) {
  Gradients terms(parameters);
  for (auto& [name, term] : terms.entries_) term.is_trained = owners_.contains(name);
  model_.backward(outputs, factor, terms);
  for (const auto& [name, optimizer] : owners_) audit->note(name, digest_of_tensor(terms.of(name)));
}

bool Stepper::forward_and_backward(std::span<const Shard> shards) {
  if (!batched_ || (audit && audit->is_due(step_)) || !batched_->takes(shards)) return false;
  const BatchedPass& pass = *batched_;
  while (!shards.empty()) {
    const auto together = shards.first(pass.most_at_once(shards));
    shards = shards.subspan(together.size());
    const BatchedPass::Result result = pass.run(together, step_, scaler.scale() / divisor_);
    const TracedPhase phase(world_.runtime(), "backward");
    // The larger shards come first, so there are few runs of equal ones.
    std::int64_t row = 0;
    for (auto equal = together.begin(); equal != together.end();) {
      const std::int64_t rows = std::ssize(equal->samples.indices);
      const auto end = std::find_if(equal, together.end(), [&](const Shard& shard) {
        return std::ssize(shard.samples.indices) != rows;
      });
      for (const Range subtree :
           plugin::subtrees_of({equal->number, equal->number + (end - equal)}, shards_)) {
        add_subtree(result, {equal, static_cast<std::size_t>(subtree.size())}, row);
        row += subtree.size() * rows;
        equal += subtree.size();
      }
    }
  }
  return true;
}

void Stepper::add_subtree(const BatchedPass::Result& result, std::span<const Shard> shards,
                          std::int64_t first_row) {
  const std::int64_t count = std::ssize(shards);
  const std::int64_t rows = count * std::ssize(shards.front().samples.indices);
  const auto own = [&](const Tensor& all) { return all.slice(first_row, first_row + rows); };
  const Range subtree{shards.front().number, shards.back().number + 1};
  if (history_) history_->note(subtree, own(result.losses));
  const int partial = engine_->open(subtree).partial;
  const Tensor& totals = engine_->totals(partial);
  sum_by_shard(own(result.losses), count, totals[0]);
  fill(totals[1], rows);
  for (std::size_t i = 0; const ParameterLayout& parameter : engine_->parameters()) {
    const auto& [dy, x] = result.factors.at(parameter.name);
    const Tensor& gradient = engine_->gradient(partial, i++);
    x ? matmul_shards(own(dy), own(x), count, gradient) : sum_by_shard(own(dy), count, gradient);
  }
}

bool Stepper::is_built_in() const {
  return BatchedPass::of(model_) && std::ranges::all_of(optimizers, [](const Optimizer* optimizer) {
           return dynamic_cast<const Sgd*>(optimizer) != nullptr ||
                  dynamic_cast<const AdamW*>(optimizer) != nullptr;
         });
}

Requests Stepper::sum(const Requests& own) {
  const TracedPhase phase(world_.runtime(), "sum");
  const Requests all = engine_->finish(own);
  if (autograd_ != nullptr) autograd_->end_sum();
  return all;
}

void Stepper::keep_sum() {
  if (history_) history_->end_step(step_);
  gradients.clear();
  for (std::size_t i = 0; const ParameterLayout& parameter : engine_->parameters())
    gradients.emplace(parameter.name, engine_->gradient(engine_->result(), i++));
}

Tensor Stepper::weight_since_update() const {
  if (!pending_weight_ && !engine_->is_weighted()) return {};
  const Tensor earlier =
      pending_weight_
          ? pending_weight_
          : tensor(world_.runtime(), std::array{static_cast<double>(pending_samples_)}, {});
  return add(earlier, cast(totals()[1], Type::f64));
}

void Stepper::accumulate() {
  for (const auto& [name, gradient] : gradients) {
    Tensor& total = accumulator_[name];
    total = total ? add(total, gradient, into(total)) : copy(gradient);
  }
  pending_weight_ = weight_since_update();
  ++pending_steps_;
  pending_samples_ += samples_;
}

bool Stepper::prepare_update() {
  for (const auto& [name, total] : accumulator_) {
    if (const auto found = gradients.find(name); found != gradients.end())
      add(total, found->second, into(found->second));
  }
  if (const Tensor weight = weight_since_update()) {
    engine_->normalize(divisor_, weight);
  } else {
    engine_->normalize(divisor_, static_cast<double>(pending_samples_ + samples_));
  }
  is_finite_ = scaler.unscale(gradients);
  for (auto& [name, gradient] : gradients) {
    if (const Type own = parameters.at(name).type(); own != gradient.type())
      gradient = cast(gradient, own);
  }
  if (autograd_ != nullptr) autograd_->set_gradients(gradients);
  return is_finite_;
}

void Stepper::update() {
  if (is_finite_ && autograd_ != nullptr) {
    autograd_->update();
  } else if (is_finite_) {
    for (const auto& [name, optimizer] : owners_)
      optimizer->step(name, parameters.at(name), gradients.at(name));
  }
  scaler.update(is_finite_);
  accumulator_.clear();
  pending_weight_ = {};
  pending_steps_ = pending_samples_ = 0;
}

// The next backward pass overwrites Lockstep's own, so there is nothing to clear.
void Stepper::drop_gradients() {
  if (autograd_ != nullptr) autograd_->set_gradients({});
}

void Stepper::wait() const {
  for (const auto& [name, gradient] : gradients) gradient.wait();
}

std::optional<StepAndShard> Stepper::first_loss_not_finite() const {
  if (autograd_ != nullptr) return autograd_->first_loss_not_finite();
  return history_ ? history_->first_not_finite() : std::nullopt;
}

std::map<std::string, bool> Stepper::not_finite(const Parameters& some) const {
  return autograd_ != nullptr ? autograd_->not_finite(some) : detail::not_finite(some);
}

Parameters Stepper::trained() const {
  Parameters some;
  for (const auto& [name, gradient] : gradients) some.emplace(name, parameters.at(name));
  return some;
}

Parameters Stepper::renamed(const Parameters& saved) const {
  return autograd_ != nullptr ? autograd_->renamed(saved) : saved;
}

State Stepper::save() const {
  State saved{{"model", parameters},
              {"scaler", scaler.save()},
              {"accumulated",
               {{"steps", pending_steps_},
                {"samples", pending_samples_},
                {"weight", pending_weight_},
                {"divisor", divisor_},
                {"gradients", accumulator_}}}};
  for (const Optimizer* optimizer : optimizers) saved["optimizers"].push_back(optimizer->save());
  return saved;
}

void Stepper::load(const State& saved) {
  const auto& states = saved.at("optimizers").as<State::List>();
  if (states.size() != optimizers.size())
    throw Error(ErrorCode::invalid_setting,
                fmt::format("the job has {} optimisers, but the checkpoint has {}",
                            optimizers.size(), states.size()));
  const Parameters values = renamed(tensors_in(saved.at("model")));
  check_fit(parameters, values);
  for (std::size_t i = 0; i < states.size(); ++i) optimizers[i]->load(states[i]);
  assign(parameters, values);

  scaler.load(saved.at("scaler"));
  const State& accumulated = saved.at("accumulated");
  pending_steps_ = accumulated.at("steps").as<std::int64_t>();
  pending_samples_ = accumulated.at("samples").as<std::int64_t>();
  if (const State* weight = accumulated.find("weight"); weight != nullptr && !weight->is_null())
    pending_weight_ = weight->as<Tensor>();
  const State* divisor = accumulated.find("divisor");
  divisor_ = divisor != nullptr ? divisor->as<double>() : nominal_weight_;

  // The job may have changed whether it scales its loss.
  const double change = scaler.scale() / saved.at("scaler").at("scale").as<double>();
  accumulator_ = renamed(tensors_in(accumulated.at("gradients")));
  for (auto& [name, total] : accumulator_) {
    total = cast(total, summed_as(total.type()));
    if (change != 1) scale(total, change, into(total));
  }
}

}  // namespace lockstep::detail
