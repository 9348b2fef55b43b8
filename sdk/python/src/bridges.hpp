// What the trainer's C++ interfaces share, where Python implements them.
//
// A bridge only borrows the Python object that it calls. The Python trainer owns both, so that the
// garbage collector sees every cycle through a user's callback.
#pragma once

#include <lockstep/data_loader.hpp>

#include "module.hpp"

namespace lockstep::python {

// These need the GIL. In Python, a batch or an Outputs is one object. It comes back as that object
// and the two tensors that C++ needs of it, each of which may be None; an Outputs also with its
// weight.
[[nodiscard]] nb::object batch_in_python(const Batch& batch);
[[nodiscard]] Batch batch_from(nb::handle parts);
[[nodiscard]] nb::object outputs_in_python(const Outputs& outputs);
[[nodiscard]] Outputs outputs_from(nb::handle parts);

void bind_models(nb::module_& module);

}  // namespace lockstep::python
