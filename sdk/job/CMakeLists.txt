find_package(Boost 1.74 CONFIG REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(ZLIB REQUIRED)
find_path(SODIUM_INCLUDE_DIR sodium.h REQUIRED)
find_library(SODIUM_LIBRARY sodium REQUIRED)

lockstep_library(job
  src/atomic_file.cpp
  src/channel.cpp
  src/checkpoint_format.cpp
  src/checkpoints.cpp
  src/communicator.cpp
  src/comparison.cpp
  src/config.cpp
  src/exchanges.cpp
  src/folder_lock.cpp
  src/health.cpp
  src/join.cpp
  src/membership.cpp
  src/pulse.cpp
  src/safetensors_reader.cpp
  src/safetensors_writer.cpp
  src/seeding.cpp
  src/sharing.cpp
  src/state.cpp
  src/state_codec.cpp
  src/stop_signals.cpp
  src/meeting/door.cpp
  src/meeting/launchers.cpp
  src/meeting/network.cpp
  src/meeting/store_client.cpp
  src/meeting/store_server.cpp
  src/meeting/token.cpp
  src/meeting/topology.cpp
  src/meeting/venue.cpp)
lockstep_install_headers(detail/sharing.hpp detail/stop_signals.hpp)
target_include_directories(lockstep_job SYSTEM PRIVATE ${SODIUM_INCLUDE_DIR})
target_link_libraries(lockstep_job
  PUBLIC Lockstep::tensor
  PRIVATE lockstep_checks Boost::headers nlohmann_json::nlohmann_json Threads::Threads ZLIB::ZLIB
          ${SODIUM_LIBRARY})
