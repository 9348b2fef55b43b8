include(../gpu/gpu.cmake)

find_package(CUDAToolkit 12.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublas)
  lockstep_skip_backend(cuda "there is no CUDA toolkit of version 12 or later, with nvcc and cuBLAS")
endif()

# Code for X.0 also runs on X.Y. An older toolkit does not know the latest ones.
execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "sm_(75|80|90|100|110|120)\n" known "${known}")
string(REPLACE "\n" "" known "${known}")
set(LOCKSTEP_CUDA_ARCHITECTURES "${known}" CACHE STRING "The NVIDIA GPUs to compile for")

# The kernels use nothing newer than sm_75, so all come from its PTX, which later GPUs can load too.
list(JOIN LOCKSTEP_CUDA_ARCHITECTURES "," codes)
set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin=${CMAKE_CXX_COMPILER} -std=c++20 -O3 -lineinfo
  -arch=compute_75 -code=${codes},compute_75 -fmad=false --expt-relaxed-constexpr
  -Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off)
if(LOCKSTEP_WERROR)
  list(APPEND nvcc -Werror=all-warnings)
endif()
set(LOCKSTEP_NVCC "${nvcc}" PARENT_SCOPE)

lockstep_gpu_plugin(cuda lib/lockstep cuda "${LOCKSTEP_CUDA_ARCHITECTURES};PTX" COMPILER ${nvcc})
target_link_libraries(lockstep_cuda PRIVATE CUDA::cudart_static CUDA::cublas)
set_target_properties(lockstep_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep_cuda LIBRARY DESTINATION lib/lockstep)
