// What the trainer shares with a user's own loop when either saves or resumes. It may change at any
// time.
#pragma once

#include <optional>
#include <utility>

#include <lockstep/communicator.hpp>
#include <lockstep/state.hpp>

namespace lockstep::detail {

// Each takes a map of a job's settings, with its "seed".

// Throws, naming a setting that differs. A seed that was drawn may.
void check_same_settings(const Runtime& runtime, const State& own, const State& saved);

// Takes the saved seed in place of one that was drawn.
void take_saved_seed(const Communicator& world, const State& saved);

// Takes maps of texts, which say what decides the bits besides the job itself. Warns on rank 0 of
// each that has changed.
void compare_platforms(const Communicator& world, const State& own, const State& saved);

using StepAndShard = std::pair<std::int64_t, int>;

// All ranks call this together, in place of a save after so many steps. Each gives a parameter that
// is no longer finite, or else "", and the first of its losses that was not.
[[noreturn]] void refuse_to_save(const Communicator& world, std::int64_t steps,
                                 const std::string& parameter,
                                 const std::optional<StepAndShard>& first_loss);

}  // namespace lockstep::detail
