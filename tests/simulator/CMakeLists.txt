# The simulated device, and the GPU plugins built against it: simcuda and simhip.
include(${PROJECT_SOURCE_DIR}/plugins/gpu/gpu.cmake)
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)

add_compile_options(-O2)

add_library(simulator SHARED
  src/blocks.cpp
  src/control.cpp
  src/cublas.cpp
  src/devices.cpp
  src/fabric.cpp
  src/graphs.cpp
  src/memory.cpp
  src/nccl.cpp
  src/nvml.cpp
  src/streams.cpp)
lockstep_unify(simulator src/graphs.cpp)  # Its members have the names of device code's macros.
target_compile_options(simulator PRIVATE -O3)
target_include_directories(simulator PUBLIC include)
target_link_libraries(simulator PRIVATE Lockstep::plugin Boost::context Threads::Threads)

# It also goes by the names of the libraries that the plugins open. Unlike a RUNPATH, an RPATH comes
# before LD_LIBRARY_PATH, where the real ones may be.
foreach(name IN ITEMS libcuda.so.1 libnccl.so.2 librccl.so.1 libnvidia-ml.so.1)
  file(CREATE_LINK libsimulator.so ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
endforeach()
target_link_options(simulator INTERFACE LINKER:--disable-new-dtags)

# Calling the C library for each step of a product would make the tests several times slower.
file(STRINGS /proc/cpuinfo has_fma REGEX "^flags.* fma " LIMIT_COUNT 1)

# An RCCL that brings another version of the HIP runtime with it.
add_library(foreign_rccl MODULE src/foreign_rccl.cpp)
target_link_libraries(foreign_rccl PRIVATE -Wl,--no-as-needed simulator)

foreach(vendor IN ITEMS cuda hip)
  lockstep_gpu_plugin(sim${vendor} tests/plugins ${vendor} "the simulator")
  target_link_libraries(lockstep_sim${vendor} PRIVATE simulator)
  target_compile_options(lockstep_sim${vendor} PRIVATE $<$<BOOL:${has_fma}>:-mfma> -fno-strict-aliasing)
endforeach()
add_dependencies(lockstep_simhip foreign_rccl)

lockstep_device_object(probe ${PROJECT_SOURCE_DIR}/plugins/hip/probe.cu)
add_executable(simhip_probe ${probe})
target_link_libraries(simhip_probe PRIVATE simulator)
add_dependencies(lockstep_simhip simhip_probe)
set_target_properties(simhip_probe PROPERTIES
  OUTPUT_NAME liblockstep_simhip.probe
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/plugins)
