// What a trainer's checkpoint holds, when it is taken, and how a job goes on from it.
#include <algorithm>
#include <cmath>

#include <lockstep/detail/backend.hpp>

#include "checks.hpp"
#include "training.hpp"

namespace lockstep::detail {
namespace {

constexpr std::array<std::pair<const char*, std::int64_t TrainState::*>, 8> kCounters{{
    {"epochs", &TrainState::epochs},
    {"steps", &TrainState::steps},
    {"samples", &TrainState::samples},
    {"updates", &TrainState::updates},
    {"skipped_updates", &TrainState::skipped_updates},
    {"steps_in_epoch", &TrainState::steps_in_epoch},
    {"steps_per_epoch", &TrainState::steps_per_epoch},
    {"evaluated", &TrainState::evaluated},
}};

// What a job that resumes must share with the one that saved, besides its model.
State identity_of(const Training& training) {
  return {{"seed", training.world.runtime().settings().seed},
          {"batch", training.data.options().batch},
          {"shards", training.options.shards},
          {"accumulate", training.options.accumulate},
          {"dataset size", training.data.dataset().size()}};
}

}  // namespace

bool Training::resume() {
  const CheckpointOptions& saving = options.checkpoints;
  if (saving.folder.empty()) return false;
  const auto checkpoint =
      store_.emplace(world, saving.folder, Retention{saving.keep_last, saving.keep_best})
          .load_latest();
  if (!checkpoint) return false;
  try {
    restore(checkpoint->state);
  } catch (const Error& error) {
    std::throw_with_nested(
        Error(error.code(),
              fmt::format("cannot resume from {}: {}", checkpoint->path.string(), error.what())));
  }
  if (world.rank() == 0) {
    world.runtime().log(
        LogLevel::info,
        fmt::format("resuming from {}{}", checkpoint->path.string(),
                    cursor_.is_stopped ? ", where a callback had stopped the job for good" : ""));
  }
  dispatcher.emit(TrainEvent::load_checkpoint);
  return true;
}

void Training::check_same_job(const State& saved) const {
  const State own = identity_of(*this);
  for (const auto& [name, value] : own.as<State::Map>()) {
    const std::string earlier = saved.at("job").at(name).json();
    if (value.json() == earlier || (name == "seed" && seeding_of(world.runtime()).is_drawn))
      continue;
    throw Error(ErrorCode::invalid_setting,
                fmt::format("the {} is {}, but was {}. Use that, or another folder.", name,
                            value.json(), earlier));
  }
  const auto steps = saved.at("counters").at("steps").as<std::int64_t>();
  const auto epochs = saved.at("counters").at("epochs").as<std::int64_t>() +
                      (saved.at("cursor").at("is_in_epoch").as<bool>() ? 1 : 0);
  if (epochs > options.epochs)
    throw Error(ErrorCode::invalid_setting,
                fmt::format("epochs is {}, but it has come to epoch {}", options.epochs, epochs));
  if (steps > options.most_steps)
    throw Error(ErrorCode::invalid_setting,
                fmt::format("most_steps is {}, but it has had {}", options.most_steps, steps));
}

State Training::snapshot() {
  State saved = stepper.save();
  saved["job"] = identity_of(*this);
  saved["model_state"] = model.save();
  saved["random"] = world.runtime().random().position().counter;
  for (const auto& [name, counter] : kCounters) saved["counters"][name] = state.*counter;
  saved["loss"] = state.loss;
  saved["metrics"] = state.metrics;
  saved["epoch_seconds"] = State::List(state.epoch_seconds.begin(), state.epoch_seconds.end());
  saved["best_scores"] = State::List(best_scores_.begin(), best_scores_.end());
  saved["cursor"] = {
      {"is_in_epoch", cursor_.is_in_epoch},
      {"is_evaluation_due", cursor_.is_evaluation_due},
      {"is_stopped", cursor_.is_stopped || wishes_to_stop},
      {"samples", cursor_.epoch_samples},
      {"loss", cursor_.epoch_loss},
      {"sampler", cursor_.is_in_epoch ? cursor_.sampler : sampler_->save().to(world.runtime())},
      {"digest", cursor_.digest},
      {"seconds", epoch_seconds()}};
  saved["events"] = dispatcher.save();
  return saved;
}

void Training::restore(const State& saved) {
  check_same_job(saved);
  stepper.load(saved);
  model.load(saved.at("model_state"));

  const Runtime& runtime = world.runtime();
  if (const Seeding seeding = seeding_of(runtime); seeding.is_drawn) {
    const auto seed = saved.at("job").at("seed").as<std::uint64_t>();
    reseed(runtime, seed, true, seeding.is_per_rank);
    if (world.rank() == 0)
      runtime.log(LogLevel::info, fmt::format("taking the checkpoint's seed, {}", seed));
  }
  RandomPosition position = runtime.random().position();
  position.counter = saved.at("random").as<std::uint64_t>();
  runtime.random() = RandomStream(position);

  for (const auto& [name, counter] : kCounters)
    state.*counter = saved.at("counters").at(name).as<std::int64_t>();
  state.resumed_from_step = state.steps;
  if (!saved.at("loss").is_null()) state.loss = saved.at("loss").as<Tensor>();
  for (const auto& [name, value] : saved.at("metrics").as<State::Map>())
    state.metrics[name] = value.as<double>();
  for (const State& seconds : saved.at("epoch_seconds").as<State::List>())
    state.epoch_seconds.push_back(seconds.as<double>());
  for (const State& score : saved.at("best_scores").as<State::List>())
    best_scores_.push_back(score.as<double>());

  const State& cursor = saved.at("cursor");
  cursor_ = {.is_in_epoch = cursor.at("is_in_epoch").as<bool>(),
             .is_evaluation_due = cursor.at("is_evaluation_due").as<bool>(),
             .is_stopped = cursor.at("is_stopped").as<bool>(),
             .epoch_samples = cursor.at("samples").as<std::int64_t>(),
             .epoch_loss = cursor.at("loss").as<Tensor>(),
             .sampler = cursor.at("sampler"),
             .digest = cursor.at("digest").as<std::uint64_t>(),
             .epoch_seconds = cursor.at("seconds").as<double>()};
  sampler_->load(cursor_.sampler.to(runtime));
  dispatcher.load(saved.at("events"));
}

std::optional<double> Training::rank_score() {
  const CheckpointOptions& saving = options.checkpoints;
  if (saving.keep_best == 0) return std::nullopt;
  const double score = saving.monitor.score(state.metrics);
  const bool is_full = std::ssize(best_scores_) >= saving.keep_best;
  if (std::isnan(score) ||
      (is_full && score <= best_scores_[saving.keep_best - 1] + saving.monitor.margin))
    return std::nullopt;
  best_scores_.insert(std::ranges::upper_bound(best_scores_, score, std::greater()), score);
  if (is_full) best_scores_.pop_back();
  return score;
}

void Training::checkpoint_if_due(bool has_evaluated) {
  if (!store_) return;
  const CheckpointOptions& saving = options.checkpoints;
  const std::optional<double> score = has_evaluated ? rank_score() : std::nullopt;
  const auto divides = [](std::int64_t period, std::int64_t count) {
    return period > 0 && count % period == 0;
  };
  const bool is_regular = cursor_.is_in_epoch ? divides(saving.every_steps, state.steps)
                                              : divides(saving.every_epochs, state.epochs);
  if (!is_regular && !score && !is_checkpoint_requested && !is_suspended_ && !is_over()) {
    if (saving.on_exception && has_evaluated) fallback_ = snapshot();
    return;
  }
  dispatcher.emit(TrainEvent::save_checkpoint);
  is_checkpoint_requested = false;
  fallback_.reset();
  store_->save(state.steps, snapshot(), score);
}

void Training::save_after_failure() {
  if (!store_ || !options.checkpoints.on_exception) return;
  if (!fallback_) {
    if (world.rank() == 0)
      world.runtime().log(LogLevel::info,
                          "there is no whole step to save beyond the newest checkpoint");
    return;
  }
  store_->save(fallback_->at("counters").at("steps").as<std::int64_t>(), *fallback_);
}

}  // namespace lockstep::detail
