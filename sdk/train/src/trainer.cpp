#include <array>
#include <chrono>
#include <cmath>
#include <utility>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/trainer.hpp>

#include "checks.hpp"
#include "progress.hpp"
#include "sharding.hpp"

namespace lockstep {
namespace {

std::string_view name_of(TrainEvent event) {
  constexpr std::array<std::string_view, 8> kNames{
      "train_begin",     "train_epoch_begin", "train_batch_begin", "train_batch_end",
      "train_epoch_end", "evaluate_begin",    "evaluate_end",      "train_end"};
  return kNames.at(static_cast<std::size_t>(event));
}

// Fisher and Yates, written out because std::shuffle differs between standard libraries.
std::vector<std::int64_t> shuffled(std::int64_t count, RandomStream random) {
  auto order = detail::sequence(count);
  for (std::size_t rest = order.size(); rest > 1; --rest)
    std::swap(order[rest - 1], order[random.next_below(rest)]);
  return order;
}

}  // namespace

// The tensors that every step reuses.
struct Trainer::Workspace {
  Workspace(const Runtime& runtime, Parameters of_model, Range shards)
      : parameters(std::move(of_model)),
        held(shards),
        terms(held.size()),
        epoch_loss(empty(runtime, {}, Type::f64)) {
    for (std::int64_t shard = held.begin; shard < held.end; ++shard) {
      gradients.emplace_back(parameters);
      losses.push_back(empty(runtime, {}));
    }
  }

  const Parameters parameters;
  const Range held;
  std::vector<Gradients> gradients;  // These three have one for each shard held.
  std::vector<Tensor> losses;
  std::vector<Tensor> terms;
  const Tensor epoch_loss;  // The sum so far.
};

Trainer::Trainer(Communicator world, const Model& model, Optimizer& optimizer, const Dataset& data,
                 const TrainOptions& options)
    : world_(std::move(world)),
      model_(model),
      optimizer_(optimizer),
      data_(data),
      options_(options) {
  detail::check_batching(world_, options.batching);
  if (options.epochs < 0)
    throw Error(ErrorCode::invalid_setting,
                fmt::format("epochs is {}, but must be at least 0", options.epochs));
  if (data.size() < 1) detail::refuse("Trainer", "the training data is empty");
  if (options.validation != nullptr && options.validation->size() < 1)
    detail::refuse("Trainer", "the validation data is empty");
  state_.steps_per_epoch = detail::batches_in(data.size(), options.batching);
  if (world_.rank() == 0) detail::show_progress(*this);
}

void Trainer::on(TrainEvent event, std::string name, std::function<void(const Trainer&)> function,
                 Filter filter) {
  if (!function) detail::refuse("Trainer::on", "\"{}\" has no function", name);
  events_[name_of(event)].listen(
      {std::move(name),
       [this, function = std::move(function)](const std::any&) { function(*this); },
       std::move(filter)});
}

void Trainer::emit(TrainEvent event) { events_[name_of(event)].emit(); }

const TrainState& Trainer::fit() {
  if (std::exchange(has_begun_, true))
    detail::refuse("fit", "this trainer has run already. Make a new one.");
  const Runtime& runtime = world_.runtime();
  Workspace workspace(runtime, model_.parameters(), world_.shards_held(options_.batching.shards));
  detail::check_agreement(world_,
                          {{"seed", runtime.settings().seed},
                           {"epochs", options_.epochs},
                           {"batch", options_.batching.batch},
                           {"shards", options_.batching.shards},
                           {"the number of training samples", data_.size()},
                           {"the number of validation samples",
                            options_.validation != nullptr ? options_.validation->size() : 0},
                           {"the number of parameters", workspace.parameters.size()}});
  for (const auto& [name, parameter] : workspace.parameters) world_.broadcast(parameter);

  emit(TrainEvent::train_begin);
  if (options_.epochs == 0) run_evaluation();
  while (state_.epochs < options_.epochs) {
    run_epoch(workspace);
    run_evaluation();
  }
  emit(TrainEvent::train_end);
  return state_;
}

void Trainer::run_epoch(Workspace& workspace) {
  const Runtime& runtime = world_.runtime();
  emit(TrainEvent::train_epoch_begin);
  const auto start = std::chrono::steady_clock::now();
  const Tensor order = tensor(
      runtime,
      shuffled(data_.size(), RandomStream(runtime.settings().seed, "shuffle", state_.epochs)));
  fill(workspace.epoch_loss, 0);
  for (std::int64_t batch = 0; batch < state_.steps_per_epoch; ++batch) {
    emit(TrainEvent::train_batch_begin);
    run_step(workspace, detail::batch_of(order, options_.batching, batch));
    ++state_.steps;
    emit(TrainEvent::train_batch_end);
  }
  for (const auto& [name, parameter] : workspace.parameters) parameter.wait();
  state_.epoch_loss = workspace.epoch_loss.item<double>() / static_cast<double>(data_.size());
  state_.epoch_seconds.push_back(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  ++state_.epochs;
  detail::check_same_parameters(world_, workspace.parameters);
  if (!std::isfinite(state_.epoch_loss) && world_.rank() == 0) {
    runtime.log(LogLevel::warning, fmt::format("the loss of epoch {} is {}. Try a lower rate.",
                                               state_.epochs, state_.epoch_loss));
  }
  emit(TrainEvent::train_epoch_end);
}

void Trainer::run_step(Workspace& workspace, const Tensor& indices) {
  const int shards = options_.batching.shards;
  const double per_sample = 1 / static_cast<double>(indices.elements());
  for (std::int64_t i = 0; i < workspace.held.size(); ++i) {
    workspace.gradients[i].clear();
    const auto shard =
        detail::forward_shard(model_, data_, indices, shards, workspace.held.begin + i, Mode::train,
                              state_.epochs, state_.steps);
    if (shard) {
      sum(shard->outputs.losses, into(workspace.losses[i]));
      model_.backward(shard->outputs, per_sample, workspace.gradients[i]);
    } else {
      fill(workspace.losses[i], 0);
    }
  }
  for (const auto& [name, parameter] : workspace.parameters) {
    for (std::int64_t i = 0; i < workspace.held.size(); ++i)
      workspace.terms[i] = workspace.gradients[i].of(name);
    optimizer_.step(name, parameter,
                    world_.shard_sum(workspace.terms, shards, into(workspace.terms.front())));
  }
  const Tensor loss = world_.shard_sum(workspace.losses, shards);
  add(workspace.epoch_loss, cast(loss, Type::f64), into(workspace.epoch_loss));
  const Tensor earlier = std::exchange(state_.loss, scale(loss, per_sample, into(loss)));

  // Where the host itself computes, running further ahead gains nothing, and the activations of all
  // the pending steps would push each other out of the cache.
  const Runtime& runtime = world_.runtime();
  if (earlier && !detail::is_asynchronous(runtime)) {
    detail::keep_pace(runtime, earlier.buffer());
  }
}

void Trainer::run_evaluation() {
  if (options_.validation == nullptr) return;
  emit(TrainEvent::evaluate_begin);
  state_.evaluation = evaluate(world_, model_, *options_.validation, options_.batching);
  emit(TrainEvent::evaluate_end);
}

}  // namespace lockstep
