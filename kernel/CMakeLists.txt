find_package(Boost 1.74 CONFIG REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

lockstep_library(kernel
  src/env/env.cpp
  src/env/events.cpp
  src/env/random.cpp
  src/env/runtime.cpp
  src/env/transfers.cpp
  src/errors/error.cpp
  src/errors/failure.cpp
  src/errors/logger.cpp
  src/graph/node.cpp
  src/memory/buffer.cpp
  src/memory/memory_pool.cpp
  src/plugins/device.cpp
  src/plugins/plugin.cpp
  src/plugins/plugin_search.cpp
  src/plugins/tables.cpp
  src/scheduler/device_queues.cpp
  src/scheduler/executor.cpp
  src/scheduler/parallel_loops.cpp
  src/scheduler/scheduler.cpp
  src/scheduler/window.cpp
  src/scheduler/workers.cpp
  src/settings/config.cpp
  src/settings/config_file.cpp
  src/settings/placement.cpp
  src/trace/tracer.cpp)
lockstep_install_headers(detail/task.hpp)
target_compile_definitions(lockstep_kernel PRIVATE BOOST_DLL_USE_STD_FS)
target_link_libraries(lockstep_kernel
  PUBLIC Lockstep::plugin
  PRIVATE lockstep_os Boost::headers nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

if(LOCKSTEP_SANITIZE MATCHES thread)
  # ThreadSanitizer cannot see the synchronisation inside a packaged oneTBB.
  target_sources(lockstep_kernel PRIVATE ${PROJECT_SOURCE_DIR}/tests/kernel/plain_arena.cpp)
else()
  find_package(TBB 2021.5 REQUIRED)
  target_sources(lockstep_kernel PRIVATE src/scheduler/arena.cpp)
  target_link_libraries(lockstep_kernel PRIVATE TBB::tbb)
endif()

# The scheduler's path for one instruction runs through several files.
if(NOT LOCKSTEP_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_link_options(lockstep_kernel PRIVATE $<$<CONFIG:Release>:-flto=auto>)
  target_compile_options(lockstep_kernel PRIVATE $<$<CONFIG:Release>:-flto=auto>)
endif()

# Its threads and its exit handler may outlive whoever loaded it.
target_link_options(lockstep_kernel PRIVATE LINKER:-z,nodelete)
