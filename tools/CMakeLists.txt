find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

lockstep_program(lockstep
  cli/config.cpp
  cli/main.cpp
  cli/plugins.cpp
  cli/run/rank_process.cpp
  cli/run/supervisor.cpp)
target_include_directories(lockstep PRIVATE cli)
target_compile_definitions(lockstep PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep PRIVATE Lockstep::job CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
