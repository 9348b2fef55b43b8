// The parts of the module lockstep._core, each in the file of its name.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "interpreter.hpp"

namespace lockstep::python {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): the parts use it.

void bind_errors(nb::module_& module);
void bind_environment(nb::module_& module);
void bind_host(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_random(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_instructions(nb::module_& module);
void bind_world(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_data(nb::module_& module);
void bind_step_engine(nb::module_& module);
void bind_trainer(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_record(nb::module_& module);
void bind_healing(nb::module_& module);
void bind_loop(nb::module_& module);

}  // namespace lockstep::python
