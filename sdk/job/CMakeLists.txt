find_package(Boost 1.74 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

lockstep_library(job
  src/atomic_file.cpp
  src/channel.cpp
  src/communicator.cpp
  src/comparison.cpp
  src/config.cpp
  src/exchanges.cpp
  src/health.cpp
  src/join.cpp
  src/membership.cpp
  src/safetensors.cpp
  src/store_client.cpp
  src/store_server.cpp)
target_link_libraries(lockstep_job
  PUBLIC Lockstep::tensor
  PRIVATE lockstep_checks Boost::headers nlohmann_json::nlohmann_json Threads::Threads)
