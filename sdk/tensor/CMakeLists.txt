lockstep_library(tensor
  src/arithmetic.cpp
  src/checks.cpp
  src/creation.cpp
  src/learning.cpp
  src/native.cpp
  src/operation.cpp
  src/recorder.cpp
  src/shape.cpp
  src/standard.cpp
  src/tensor.cpp)
lockstep_install_headers(detail/native.hpp)
target_link_libraries(lockstep_tensor PUBLIC Lockstep::kernel)

# The argument checks, which the libraries above this one share. They are not installed.
add_library(lockstep_checks INTERFACE)
target_include_directories(lockstep_checks INTERFACE internal)
target_link_libraries(lockstep_tensor PRIVATE lockstep_checks)

# An option with two names is an anonymous union, which GCC calls uninitialised when a list of
# designators leaves it out, although it has a default. Clang asks for braces round its value.
target_compile_options(lockstep_tensor PUBLIC
  $<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang>:-Wno-missing-field-initializers>
  $<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-missing-braces>)
