find_package(Boost 1.74 CONFIG REQUIRED)
find_package(Iconv REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

lockstep_library(kernel
  src/buffer.cpp
  src/config.cpp
  src/config_file.cpp
  src/device.cpp
  src/env.cpp
  src/error.cpp
  src/events.cpp
  src/failure.cpp
  src/logger.cpp
  src/memory_pool.cpp
  src/placement.cpp
  src/plugin.cpp
  src/plugin_search.cpp
  src/processors.cpp
  src/random.cpp
  src/runtime.cpp
  src/setup.cpp
  src/spelling.cpp
  src/tables.cpp
  src/transfers.cpp
  src/scheduler/device_queues.cpp
  src/scheduler/executor.cpp
  src/scheduler/node.cpp
  src/scheduler/parallel_loops.cpp
  src/scheduler/scheduler.cpp
  src/scheduler/window.cpp
  src/scheduler/workers.cpp
  src/trace/trace_file.cpp
  src/trace/tracer.cpp)
lockstep_install_headers(detail/task.hpp)
target_compile_definitions(lockstep_kernel PRIVATE BOOST_DLL_USE_STD_FS)
target_link_libraries(lockstep_kernel
  PUBLIC Lockstep::plugin
  PRIVATE Boost::headers Iconv::Iconv nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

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

add_executable(lockstep_probe probe/main.cpp)
target_include_directories(lockstep_probe PRIVATE src)
target_link_libraries(lockstep_probe PRIVATE Lockstep::kernel nlohmann_json::nlohmann_json)
set_target_properties(lockstep_probe PROPERTIES
  OUTPUT_NAME probe
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/lockstep
  INSTALL_RPATH $ORIGIN/..)
install(TARGETS lockstep_probe RUNTIME DESTINATION lib/lockstep)
