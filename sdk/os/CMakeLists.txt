# What Linux, the launcher and the user's files say to a process. It is linked in, and not installed.
find_path(RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h REQUIRED)

add_library(lockstep_os STATIC
  src/endpoint.cpp
  src/launcher.cpp
  src/memory.cpp
  src/numa.cpp
  src/processors.cpp
  src/text.cpp
  src/trace_file.cpp
  src/user_files.cpp)
target_include_directories(lockstep_os PUBLIC include)
target_include_directories(lockstep_os SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(lockstep_os PRIVATE fmt::fmt)
lockstep_unify(lockstep_os)
