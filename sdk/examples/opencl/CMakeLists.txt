# A project of its own, built against an installed Lockstep.
cmake_minimum_required(VERSION 3.25)
project(LockstepOpenCl LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Lockstep REQUIRED)
find_package(OpenCL 1.2 REQUIRED)
include(embed.cmake)

lockstep_add_plugin(opencl device.cpp operations.cpp plugin.cpp stream.cpp)
embed_kernels(lockstep_opencl ${Lockstep_INCLUDE_DIR})
target_link_libraries(lockstep_opencl PRIVATE OpenCL::OpenCL)
install(TARGETS lockstep_opencl LIBRARY DESTINATION lib/lockstep)
