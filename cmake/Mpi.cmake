# stretto::mpi, where there is an MPI. It is a library of its own, so that the core needs none.
set(MPI_CXX_SKIP_MPICXX ON)
if(NOT CMAKE_CROSSCOMPILING AND NOT STRETTO_SANITIZE)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  add_library(stretto_mpi SHARED src/mpi/group_from_mpi.cpp src/mpi/mpi_engine.cpp)
  add_library(stretto::mpi ALIAS stretto_mpi)
  set_target_properties(stretto_mpi PROPERTIES EXPORT_NAME mpi INSTALL_RPATH "$ORIGIN")
  target_include_directories(stretto_mpi PRIVATE src)
  # Its users link their MPI themselves.
  target_link_libraries(stretto_mpi PUBLIC stretto PRIVATE MPI::MPI_CXX Threads::Threads)
endif()
