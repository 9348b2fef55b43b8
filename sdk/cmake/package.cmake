# Installs what find_package(Lockstep) reads.

include(CMakePackageConfigHelpers)

write_basic_package_version_file(${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(EXPORT Lockstep NAMESPACE Lockstep:: FILE LockstepTargets.cmake
        DESTINATION lib/cmake/Lockstep)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/LockstepConfig.cmake
              ${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake
        DESTINATION lib/cmake/Lockstep)
