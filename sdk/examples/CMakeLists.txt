find_package(CLI11 2.1 REQUIRED)
find_package(ZLIB REQUIRED)

lockstep_program(lockstep-fashion fashion/flags.cpp fashion/idx.cpp fashion/main.cpp)
target_link_libraries(lockstep-fashion PRIVATE Lockstep::lockstep CLI11::CLI11 fmt::fmt ZLIB::ZLIB)
