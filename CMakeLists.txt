cmake_minimum_required(VERSION 3.25)
project(Lockstep VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "A runtime for training and simulation jobs that repeat bit for bit")

option(LOCKSTEP_TESTS "Build the tests" OFF)
option(LOCKSTEP_PYTHON "Build the Python package, for which Python needs nanobind" OFF)
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)
option(LOCKSTEP_GPU "Build each GPU plugin whose toolkit is installed" ON)
set(LOCKSTEP_REQUIRE "" CACHE STRING "What must not be left out: cuda;hip, and the tests of torch")
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

include(sdk/cmake/targets.cmake)

# Each depends only on those above it.
add_subdirectory(sdk/os)
add_subdirectory(sdk/plugin)
add_subdirectory(sdk/collectives)
add_subdirectory(plugins/cpu)
if(LOCKSTEP_GPU)
  add_subdirectory(plugins/cuda)
  add_subdirectory(plugins/hip)
endif()
add_subdirectory(kernel)
add_subdirectory(sdk/tensor)
add_subdirectory(sdk/job)
add_subdirectory(sdk/train)
add_subdirectory(sdk/examples)
add_subdirectory(tools)
if(LOCKSTEP_PYTHON)
  add_subdirectory(sdk/python)
endif()

include(sdk/cmake/package.cmake)

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
