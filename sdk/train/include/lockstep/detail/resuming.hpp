// What the trainer shares with a user's own loop when either resumes. It may change at any time.
#pragma once

#include <lockstep/communicator.hpp>
#include <lockstep/state.hpp>

namespace lockstep::detail {

// Each takes a map of a job's settings, with its "seed".

// Throws, naming a setting that differs. A seed that was drawn may.
void check_same_settings(const Runtime& runtime, const State& own, const State& saved);

// Takes the saved seed in place of one that was drawn.
void take_saved_seed(const Communicator& world, const State& saved);

}  // namespace lockstep::detail
