cmake_minimum_required(VERSION 3.25)
project(@NAME@_backend LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Lockstep REQUIRED)

lockstep_add_plugin(@NAME@ plugin.cpp core_set.cpp)
install(TARGETS lockstep_@NAME@ LIBRARY DESTINATION lib/lockstep)

add_executable(example example.cpp)
target_link_libraries(example PRIVATE Lockstep::lockstep)
