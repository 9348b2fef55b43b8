// The job that this process is a rank of.
#pragma once

#include <lockstep/communicator.hpp>

namespace lockstep::python {

// Meets the other ranks at first use. Call it without the GIL.
[[nodiscard]] Communicator world();

}  // namespace lockstep::python
