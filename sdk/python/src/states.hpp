// A State as Python has it: None, bool, int, float, str, Tensor, list, or dict by str.
#pragma once

#include <lockstep/state.hpp>

#include "interpreter.hpp"

namespace lockstep::python {

// Both need the GIL.
[[nodiscard]] State state_of(nb::handle value);
[[nodiscard]] nb::object value_of(const State& state);

}  // namespace lockstep::python
