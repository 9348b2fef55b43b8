// How a trainer repeats a step, and how a replacement gets to where the others are.
#include "trainer/training.hpp"

namespace lockstep::detail {

std::optional<Requests> Training::sum_batch_until_it_counts(std::int64_t& samples) {
  const Runtime& runtime = world.runtime();
  const bool is_audited = stepper.audit && stepper.audit->is_due(state.steps);
  std::optional<Requests> all;
  if (!heals(world) && !is_audited) {
    all = sum_batch(samples);
    if (all && stepper.record) stepper.record->collect();
    return all;
  }

  std::optional<Recorder::Scope> unrecorded(std::in_place, nullptr);
  const Dispatcher::Undo before = dispatcher.prepare_undo(runtime);
  const RandomStream random = runtime.random();
  if (!is_audited) unrecorded.reset();
  bool is_repeated = false;
  transaction(world, [&] {
    do {
      if (std::exchange(is_repeated, true)) {
        const Recorder::Scope interruption(nullptr);
        dispatcher.undo(before, runtime);
        runtime.random() = random;
      }
      all = sum_batch(samples);
    } while (all && is_audited && !stepper.audit->passes());
    if (all && stepper.record) stepper.record->collect();
  });
  return all;
}

void Training::let_ranks_change() {
  if (!heals(world)) return;
  if (resize(world, position_, std::bind_front(&Training::state_for_newcomer, this),
             std::bind_front(&Training::take_state_of_peer, this)))
    stepper.audit->try_newcomer(state.steps);
}

State Training::state_for_newcomer() {
  State saved = snapshot();
  saved["cursor"]["is_stopped"] = false;  // A request counts only once all have agreed on it.
  saved["resumed_from_step"] = state.resumed_from_step;
  saved["record"] = stepper.record ? stepper.record->size() : 0;
  return saved;
}

void Training::take_state_of_peer(const State& saved) {
  state.epoch_seconds.clear();
  best_scores_.clear();
  restore(saved);
  state.resumed_from_step = saved.at("resumed_from_step").as<std::int64_t>();
  if (stepper.record) stepper.record->go_on_from(saved.at("record").as<std::uintmax_t>());
  reopen_epoch();
}

}  // namespace lockstep::detail
