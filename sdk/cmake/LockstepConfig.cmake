# Lockstep::lockstep is the whole runtime. Its layers are Lockstep::kernel, Lockstep::tensor,
# Lockstep::job and Lockstep::train. A plugin is made with lockstep_add_plugin, on Lockstep::plugin,
# which is headers only. They are in Lockstep_INCLUDE_DIR.

include(${CMAKE_CURRENT_LIST_DIR}/LockstepTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/plugin.cmake)
get_target_property(Lockstep_INCLUDE_DIR Lockstep::plugin INTERFACE_INCLUDE_DIRECTORIES)
