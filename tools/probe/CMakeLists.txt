# The kernel runs it to look at a plugin that may crash or hang.
add_executable(lockstep_probe main.cpp)
target_link_libraries(lockstep_probe PRIVATE Lockstep::kernel lockstep_collectives lockstep_os
  nlohmann_json::nlohmann_json)
set_target_properties(lockstep_probe PROPERTIES
  OUTPUT_NAME probe
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/lockstep
  INSTALL_RPATH $ORIGIN/..)
install(TARGETS lockstep_probe RUNTIME DESTINATION lib/lockstep)
