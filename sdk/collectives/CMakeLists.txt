# What Lockstep's own implementations of the collectives share. Headers only, and not installed.
add_library(lockstep_collectives INTERFACE)
target_include_directories(lockstep_collectives INTERFACE include)
target_link_libraries(lockstep_collectives INTERFACE Lockstep::plugin)
