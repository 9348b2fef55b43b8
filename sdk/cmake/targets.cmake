# How Lockstep's own libraries, plugins and programs are built. The build tree has the shape of an
# installed one, and both can be moved.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

option(LOCKSTEP_UNIFY "Compile the sources of a folder as one file" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${LOCKSTEP_WERROR})

# Contracting a * b + c would make the bits depend on the compiler's choices.
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
                    -ffp-contract=off -fno-math-errno -fno-semantic-interposition)
add_link_options(LINKER:--as-needed)
if(LOCKSTEP_SANITIZE)
  add_compile_options(-fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${LOCKSTEP_SANITIZE})
else()
  add_link_options(LINKER:--no-undefined)
endif()

# A conda environment's compiler has a C library of its own, whose headers the system's would hide.
if(DEFINED ENV{CONDA_PREFIX})
  set(conda $ENV{CONDA_PREFIX})
  cmake_path(IS_PREFIX conda ${CMAKE_CXX_COMPILER} NORMALIZE is_condas_compiler)
  if(is_condas_compiler)
    list(APPEND CMAKE_PREFIX_PATH ${conda})
    list(APPEND CMAKE_SYSTEM_IGNORE_PREFIX_PATH /usr/local /usr /)
  endif()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/plugin.cmake)
find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

# lockstep_unify(TARGET [FILE...]): compiles the target's C++ sources of each folder, or of all of src/, as
# one file, but for those given, because the compiler and the linter spend most of their time on headers.
# Clang's analyzer looks into included sources only if that file's name has "UnifiedSource".
function(lockstep_unify target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${LOCKSTEP_UNIFY} UNITY_BUILD_MODE GROUP
    UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
  # GCC would take the included sources for headers.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  list(REMOVE_ITEM sources ${ARGN})
  foreach(source IN LISTS sources)
    string(REGEX REPLACE "^src/.*/" "src/" source_in_top ${source})
    cmake_path(GET source_in_top PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP UnifiedSource_${folder})
  endforeach()
endfunction()

# lockstep_install_headers(FILE...): those under include/, but from a detail folder only the ones
# given, which public headers include.
function(lockstep_install_headers)
  install(DIRECTORY include/ DESTINATION include PATTERN detail EXCLUDE)
  foreach(file IN LISTS ARGN)
    cmake_path(GET file PARENT_PATH folder)
    install(FILES include/lockstep/${file} DESTINATION include/lockstep/${folder})
  endforeach()
endfunction()

# lockstep_library(NAME SOURCE...): Lockstep::NAME, with the headers under include/.
function(lockstep_library name)
  set(target lockstep_${name})
  add_library(${target} SHARED ${ARGN})
  add_library(Lockstep::${name} ALIAS ${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
    PRIVATE src)
  target_link_libraries(${target} PRIVATE fmt::fmt)
  lockstep_limit_exports(${target} library.map)
  lockstep_unify(${target})
  set_target_properties(${target} PROPERTIES
    EXPORT_NAME ${name}
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}  # No binary interface is promised.
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
    INSTALL_RPATH $ORIGIN)
  install(TARGETS ${target} EXPORT Lockstep LIBRARY DESTINATION lib)
endfunction()

# lockstep_plugin(NAME FOLDER SOURCE...): FOLDER/liblockstep_NAME.so. It sees the plugin SDK alone.
function(lockstep_plugin name folder)
  lockstep_add_plugin(${name} ${ARGN})
  target_compile_definitions(lockstep_${name} PRIVATE
    LOCKSTEP_PLUGIN_NAME="${name}" LOCKSTEP_VERSION="${PROJECT_VERSION}")
  set_target_properties(lockstep_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
endfunction()

# lockstep_program(NAME SOURCE...): bin/NAME.
function(lockstep_program name)
  add_executable(${name} ${ARGN})
  add_dependencies(${name} lockstep_cpu lockstep_probe)
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
    INSTALL_RPATH $ORIGIN/../lib)
  install(TARGETS ${name} RUNTIME DESTINATION bin)
endfunction()
