# How a backend is built from the source in this folder and a vendor's layer.
include_guard(GLOBAL)

# lockstep_gpu_plugin(NAME FOLDER VENDOR ARCHITECTURES [COMPILER command...])
# The compiler is that of the .cu files. Without one, they are compiled as ordinary C++.
function(lockstep_gpu_plugin name folder vendor architectures)
  cmake_parse_arguments(PARSE_ARGV 4 given "" "" "COMPILER")
  set(gpu ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(layer ${PROJECT_SOURCE_DIR}/plugins/${vendor})
  set(sources
    collectives/communicator.cpp
    collectives/link.cpp
    collectives/steps.cpp
    collectives/tree_reduction.cpp
    device.cpp
    errors.cpp
    graphs.cpp
    kernels/combine.cu
    kernels/elementwise.cu
    kernels/loss.cu
    kernels/matmul.cu
    kernels/movement.cu
    kernels/optimizers.cu
    kernels/random.cu
    kernels/reductions.cu
    plugin.cpp
    range_checks.cpp
    stream.cpp)
  list(TRANSFORM sources PREPEND ${gpu}/)
  set(own_cuda blas.cpp health.cpp vendor.cpp)
  set(own_hip probing.cpp vendor.cpp)
  list(TRANSFORM own_${vendor} PREPEND ${layer}/)
  list(APPEND sources ${own_${vendor}})

  set(inputs)
  foreach(source IN LISTS sources)
    if(source MATCHES "\\.cu$")
      lockstep_device_object(source ${source}
        ${given_COMPILER} INCLUDES ${gpu} ${layer} ${PROJECT_SOURCE_DIR}/sdk/plugin/include
        ${PROJECT_SOURCE_DIR}/sdk/collectives/include)
    endif()
    list(APPEND inputs ${source})
  endforeach()

  lockstep_plugin(${name} ${folder} ${inputs})
  lockstep_unify(lockstep_${name})
  list(JOIN architectures ", " architectures)
  target_compile_definitions(lockstep_${name} PRIVATE LOCKSTEP_GPU_ARCHITECTURES="${architectures}")
  target_include_directories(lockstep_${name} PRIVATE ${gpu} ${layer})
  target_link_libraries(lockstep_${name} PRIVATE lockstep_collectives lockstep_os fmt::fmt
    Threads::Threads ${CMAKE_DL_LIBS})
endfunction()

# lockstep_device_object(RESULT SOURCE [command...] INCLUDES folder...): what to add to a target
# for a .cu file. CMake's own HIP language does not find Debian's files, so the compiler is driven
# directly.
function(lockstep_device_object result source)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "" "INCLUDES")
  if(NOT given_UNPARSED_ARGUMENTS)
    set_source_files_properties(${source} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
    set(${result} ${source} PARENT_SCOPE)
    return()
  endif()
  cmake_path(GET source FILENAME file)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${file}.o)
  list(TRANSFORM given_INCLUDES PREPEND -I)
  add_custom_command(OUTPUT ${object}
    COMMAND ${given_UNPARSED_ARGUMENTS} ${given_INCLUDES} -MD -MF ${object}.d -c ${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    VERBATIM)
  set(${result} ${object} PARENT_SCOPE)
endfunction()

# Leaves a backend out, unless it is required.
macro(lockstep_skip_backend name reason)
  if("${name}" IN_LIST LOCKSTEP_REQUIRE)
    message(FATAL_ERROR "The ${name} plugin is required, but ${reason}.")
  endif()
  message(STATUS "Leaving out the ${name} plugin: ${reason}")
  return()
endmacro()
