# Installs what find_package(Lockstep) reads.

include(CMakePackageConfigHelpers)

write_basic_package_version_file(${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
# The build tree can be found too.
export(EXPORT Lockstep NAMESPACE Lockstep:: FILE ${PROJECT_BINARY_DIR}/LockstepTargets.cmake)
foreach(file IN ITEMS LockstepConfig.cmake plugin.cmake plugin.map)
  configure_file(${CMAKE_CURRENT_LIST_DIR}/${file} ${PROJECT_BINARY_DIR}/${file} COPYONLY)
endforeach()

install(EXPORT Lockstep NAMESPACE Lockstep:: FILE LockstepTargets.cmake
        DESTINATION lib/cmake/Lockstep)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/LockstepConfig.cmake
              ${CMAKE_CURRENT_LIST_DIR}/plugin.cmake ${CMAKE_CURRENT_LIST_DIR}/plugin.map
              ${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake
        DESTINATION lib/cmake/Lockstep)
