add_library(lockstep_plugin INTERFACE)
add_library(Lockstep::plugin ALIAS lockstep_plugin)
target_compile_features(lockstep_plugin INTERFACE cxx_std_20)
target_include_directories(lockstep_plugin INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
set_target_properties(lockstep_plugin PROPERTIES EXPORT_NAME plugin)
install(TARGETS lockstep_plugin EXPORT Lockstep)
lockstep_install_headers(plugin/detail/signature.hpp)

# What `lockstep new-plugin` copies.
foreach(file IN ITEMS CMakeLists.txt README.md core_set.cpp device.hpp example.cpp plugin.cpp)
  configure_file(template/${file} ${PROJECT_BINARY_DIR}/share/lockstep/template/${file} COPYONLY)
endforeach()
install(DIRECTORY template DESTINATION share/lockstep)
