# Lockstep::lockstep is the whole runtime. Its layers are Lockstep::kernel, Lockstep::tensor,
# Lockstep::job and Lockstep::train. A plugin uses Lockstep::plugin, which is headers only.

include(${CMAKE_CURRENT_LIST_DIR}/LockstepTargets.cmake)
