// Callbacks that Python implements.
#pragma once

#include <lockstep/callback.hpp>

#include "module.hpp"

namespace lockstep::python {

// For an object with `event`, `run` and, unless that is None, `filter`. It needs the GIL.
[[nodiscard]] Hook hook_of(nb::handle hook);

void bind_callbacks(nb::module_& module);

}  // namespace lockstep::python
