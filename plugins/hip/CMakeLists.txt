include(../gpu/gpu.cmake)

set(places HINTS ENV ROCM_PATH PATHS /opt/rocm)
find_program(HIPCC hipcc ${places} PATH_SUFFIXES bin)
find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h ${places} PATH_SUFFIXES include)
find_library(HIP_LIBRARY amdhip64 ${places} PATH_SUFFIXES lib)
if(NOT HIPCC OR NOT HIP_INCLUDE_DIR OR NOT HIP_LIBRARY)
  lockstep_skip_backend(hip "there is no hipcc with libamdhip64")
endif()

add_library(hip_runtime INTERFACE)
target_include_directories(hip_runtime SYSTEM INTERFACE ${HIP_INCLUDE_DIR})
target_compile_definitions(hip_runtime INTERFACE __HIP_PLATFORM_AMD__)
target_link_libraries(hip_runtime INTERFACE ${HIP_LIBRARY})

# An older hipcc does not know the latest ones.
if(NOT DEFINED LOCKSTEP_HIP_ARCHITECTURES)
  foreach(gpu IN ITEMS gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1201)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${HIPCC} --offload-arch=${gpu}
      -E -x hip /dev/null RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(status EQUAL 0)
      list(APPEND known ${gpu})
    endif()
  endforeach()
  if(NOT known)
    lockstep_skip_backend(hip "${HIPCC} compiles for none of the usual GPUs")
  endif()
endif()
set(LOCKSTEP_HIP_ARCHITECTURES "${known}" CACHE STRING "The AMD GPUs to compile for")
list(TRANSFORM LOCKSTEP_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE targets)
# Where nvcc is installed too, hipcc would otherwise compile for NVIDIA.
set(hipcc ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${HIPCC} ${targets} -std=c++20 -O3 -fPIC
  -fvisibility=hidden -ffp-contract=off -fno-gpu-flush-denormals-to-zero
  -fhip-fp32-correctly-rounded-divide-sqrt -Wall -Wextra -Wno-unused-command-line-argument)
if(LOCKSTEP_WERROR)
  list(APPEND hipcc -Werror)
endif()
set(LOCKSTEP_HIPCC "${hipcc}" PARENT_SCOPE)

lockstep_gpu_plugin(hip lib/lockstep hip "${LOCKSTEP_HIP_ARCHITECTURES}" COMPILER ${hipcc})
target_link_libraries(lockstep_hip PRIVATE hip_runtime)

lockstep_device_object(probe ${CMAKE_CURRENT_SOURCE_DIR}/probe.cu ${hipcc})
add_executable(hip_probe ${probe})
target_link_libraries(hip_probe PRIVATE hip_runtime)
add_dependencies(lockstep_hip hip_probe)
set_target_properties(hip_probe PROPERTIES
  LINKER_LANGUAGE CXX
  OUTPUT_NAME liblockstep_hip.probe
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/lockstep)

set_target_properties(lockstep_hip hip_probe PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep_hip hip_probe DESTINATION lib/lockstep)
