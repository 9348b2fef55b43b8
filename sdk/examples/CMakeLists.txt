find_package(CLI11 2.1 REQUIRED)
find_package(ZLIB REQUIRED)

lockstep_program(lockstep-fashion fashion/flags.cpp fashion/idx.cpp fashion/main.cpp)
target_link_libraries(lockstep-fashion PRIVATE Lockstep::lockstep CLI11::CLI11 fmt::fmt ZLIB::ZLIB)

if(LOCKSTEP_TESTS)  # So that the compiler's warnings and the linter see it.
  add_library(hello OBJECT hello/hello.cpp)
  target_link_libraries(hello PRIVATE Lockstep::lockstep)
endif()
