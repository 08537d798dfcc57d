# Each library is taken from the system, or else fetched at a pinned release.

# Sets `out` to the folder of the unpacked release, or stops and names the package to install.
function(stretto_fetch name url package out)
  set(folder ${PROJECT_BINARY_DIR}/downloads)
  file(GLOB unpacked LIST_DIRECTORIES true ${folder}/${name}-*)
  if(NOT unpacked)
    message(STATUS "${name} is not installed; fetching ${url}")
    file(DOWNLOAD ${url} ${folder}/${name}.tar.gz STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(GET status 0 code)
    if(NOT code EQUAL 0)
      message(FATAL_ERROR "${name} is missing and could not be fetched. Install ${package}.")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${folder}/${name}.tar.gz DESTINATION ${folder})
    file(GLOB unpacked LIST_DIRECTORIES true ${folder}/${name}-*)
  endif()
  set(${out} ${unpacked} PARENT_SCOPE)
endfunction()

# Only Highway's headers are needed.
macro(stretto_find_highway)
  find_path(STRETTO_HIGHWAY_DIR hwy/highway.h)
  if(STRETTO_HIGHWAY_DIR AND CMAKE_CROSSCOMPILING)
    # The headers beside Highway's are for the wrong machine.
    file(COPY ${STRETTO_HIGHWAY_DIR}/hwy DESTINATION ${PROJECT_BINARY_DIR}/highway)
    set(STRETTO_HIGHWAY_DIR ${PROJECT_BINARY_DIR}/highway)
  elseif(NOT STRETTO_HIGHWAY_DIR)
    stretto_fetch(highway https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
                  "libhwy-dev (Debian, Ubuntu), highway-devel (Fedora) or libhwy (conda-forge)"
                  STRETTO_HIGHWAY_DIR)
  endif()
endmacro()

# Debian keeps the sources beside the library, and a cross build needs those.
macro(stretto_find_googletest)
  if(NOT CMAKE_CROSSCOMPILING)
    find_package(GTest CONFIG QUIET)
  endif()
  if(NOT TARGET GTest::gmock_main)
    set(googletest_dir /usr/src/googletest)
    if(NOT EXISTS ${googletest_dir}/googlemock)
      stretto_fetch(googletest https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
                    "libgmock-dev (Debian, Ubuntu) or gmock-devel (Fedora)" googletest_dir)
    endif()
    set(INSTALL_GTEST OFF)
    set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
    add_subdirectory(${googletest_dir} googletest EXCLUDE_FROM_ALL SYSTEM)
  endif()
endmacro()
