# The examples of README.md and docs/, taken from the pages themselves.

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${pages} ${PROJECT_SOURCE_DIR}/README.md extract.py manual.py)
set(blocks ${CMAKE_CURRENT_BINARY_DIR}/blocks)
execute_process(COMMAND ${NUMPY_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/extract.py ${blocks}
                COMMAND_ERROR_IS_FATAL ANY)

lockstep_tests(docs
  SOURCES examples_test.cpp
  LIBRARIES Lockstep::lockstep MPI::MPI_CXX simulator
  NEEDS lockstep lockstep-fashion lockstep_simcuda)
target_include_directories(docs_tests PRIVATE ${blocks})
target_compile_options(docs_tests PRIVATE -Wno-conversion)

file(GLOB programs ${blocks}/*.cpp)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM LAST_ONLY name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE Lockstep::lockstep)
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(docs_tests ${name})
endforeach()

add_test(NAME Manual.AgreesWithTheTree
         COMMAND ${NUMPY_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/manual_test.py)
set_tests_properties(Manual.AgreesWithTheTree PROPERTIES
  LABELS docs TIMEOUT ${LOCKSTEP_TEST_TIMEOUT} ENVIRONMENT BUILD_FOLDER=${PROJECT_BINARY_DIR})
