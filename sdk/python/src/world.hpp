// The job that this process is a rank of.
#pragma once

#include <lockstep/communicator.hpp>

namespace lockstep::python {

// Meets the other ranks at first use. Call it without the GIL. A rank on its own gets a new
// communicator each time, so that one failed trainer does not fail all later ones, as at a prompt.
[[nodiscard]] Communicator world();

// The same ranks, at no cost. It is `lockstep.world` itself.
[[nodiscard]] const Communicator& whole_world();

}  // namespace lockstep::python
