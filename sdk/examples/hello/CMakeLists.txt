# A project of its own, built against an installed Lockstep.
cmake_minimum_required(VERSION 3.25)
project(Hello LANGUAGES CXX)

find_package(Lockstep REQUIRED)
add_executable(hello hello.cpp)
target_link_libraries(hello PRIVATE Lockstep::lockstep)
