// Compares and converts whole sets of parameters.
#pragma once

#include <lockstep/communicator.hpp>
#include <lockstep/parameters.hpp>
#include <lockstep/state.hpp>

namespace lockstep::detail {

[[nodiscard]] Parameters tensors_in(const State& map);

// Throws ErrorCode::invalid_setting, naming a parameter, unless names, shapes and types are equal.
void check_fit(const Parameters& parameters, const Parameters& values);

// Throws on every rank, naming a parameter, if the ranks' copies of it have drifted apart.
void check_same_on_all_ranks(const Communicator& world, const Parameters& parameters);

// For each that is not: whether it has a NaN, or else only infinities. It waits.
[[nodiscard]] std::map<std::string, bool> not_finite(const Parameters& parameters);

// Those of f16 and bf16 get the type of a parameter that holds them exactly.
[[nodiscard]] Parameters widened(Parameters values, const Parameters& parameters);

}  // namespace lockstep::detail
