// The core set of operations, as launches of the kernels in kernels/.
#pragma once

#include <lockstep/plugin/operation.hpp>

namespace opencl {

lockstep::plugin::OperationList core_set();

}  // namespace opencl
