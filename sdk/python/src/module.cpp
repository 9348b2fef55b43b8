#include "module.hpp"

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's.
NB_MODULE(_core, module) {
  namespace python = lockstep::python;
  // The Env is never destroyed, and neither are the objects that it still refers to.
  nanobind::set_leak_warnings(false);
  module.attr("version") = LOCKSTEP_VERSION;
  python::bind_errors(module);
  python::bind_environment(module);
  python::bind_host(module);
  python::bind_tensors(module);
  python::bind_random(module);
  python::bind_operations(module);
  python::bind_arrays(module);
  python::bind_instructions(module);
  python::bind_world(module);
  python::bind_layers(module);
  python::bind_data(module);
  python::bind_record(module);
  python::bind_healing(module);
  python::bind_step_engine(module);
  python::bind_trainer(module);
  python::bind_checkpoints(module);
  python::bind_loop(module);
}
