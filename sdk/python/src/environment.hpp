// The module's one Env, from its first use to the end of the interpreter.
#pragma once

#include <lockstep/runtime.hpp>

namespace lockstep::python {

// Starts the Env if need be, which takes the GIL. Any thread may call it.
[[nodiscard]] const Runtime& runtime();

}  // namespace lockstep::python
