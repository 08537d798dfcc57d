# What `cmake --install` gives C++ users.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/stretto)
install(TARGETS stretto EXPORT stretto)
if(TARGET stretto_mpi)
  install(TARGETS stretto_mpi EXPORT stretto)
endif()
install(DIRECTORY include/stretto DESTINATION include)
install(EXPORT stretto NAMESPACE stretto:: FILE strettoConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(strettoConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/strettoConfigVersion.cmake DESTINATION ${package_dir})
