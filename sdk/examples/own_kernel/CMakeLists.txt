# A project of its own, built against an installed Lockstep. docs/gpus.md has the command for HIP.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_CUDA_ARCHITECTURES 75 CACHE STRING "Its PTX runs on all later GPUs too")
project(Pi LANGUAGES CXX CUDA)

find_package(Lockstep REQUIRED)
add_executable(pi pi.cu)
target_compile_options(pi PRIVATE -std=c++20)  # CUDA_STANDARD 20 needs CMake 3.25.2.
target_link_libraries(pi PRIVATE Lockstep::lockstep)
