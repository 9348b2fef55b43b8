# The Python package. In a wheel, its folder is the installed tree. In the build tree, it is
# python/lockstep, with links to its sources and to the tree's programs.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3.1 CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/lockstep)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NB_DOMAIN lockstep
  src/arrays.cpp
  src/callbacks.cpp
  src/checkpoints.cpp
  src/data.cpp
  src/environment.cpp
  src/errors.cpp
  src/healing.cpp
  src/host.cpp
  src/instructions.cpp
  src/interpreter.cpp
  src/layers.cpp
  src/loop.cpp
  src/models.cpp
  src/module.cpp
  src/operations.cpp
  src/printing.cpp
  src/random.cpp
  src/record.cpp
  src/states.cpp
  src/step_engine.cpp
  src/tensors.cpp
  src/trainer.cpp
  src/world.cpp)
target_link_libraries(_core PRIVATE Lockstep::lockstep lockstep_os fmt::fmt Threads::Threads)
target_compile_definitions(_core PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_options(_core PRIVATE LINKER:-z,undefs)  # The interpreter has its symbols.
# Unlike a RUNPATH, an RPATH leaves the interpreter's own in force. Under conda that finds its newer
# libstdc++, which a PyTorch that is imported later needs.
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
add_dependencies(_core lockstep)
set_target_properties(_core PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)
lockstep_unify(_core)
set_target_properties(nanobind-static PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 COMPILE_WARNING_AS_ERROR OFF EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(nanobind-static PRIVATE -w)

nanobind_add_stub(core_stub MODULE _core OUTPUT ${package}/_core.pyi INCLUDE_PRIVATE
  PYTHON_PATH ${package} DEPENDS _core PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/src/stub_patterns.txt)

file(MAKE_DIRECTORY ${package})
file(GLOB old_links ${package}/*.py)
foreach(link IN LISTS old_links)
  file(REMOVE ${link})  # Its source may be gone.
endforeach()
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/lockstep lockstep/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/lockstep/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ../../bin ${package}/bin SYMBOLIC)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION .)
  install(FILES ${package}/_core.pyi DESTINATION .)
endif()
