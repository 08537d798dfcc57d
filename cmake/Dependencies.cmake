# Each library is taken from the system, or else fetched at a pinned release and checked by its hash.

# Sets `out` to the folder of the unpacked release, or stops and names the package to install.
function(stretto_fetch name url sha256 package out)
  set(folder ${PROJECT_BINARY_DIR}/downloads)
  file(GLOB unpacked LIST_DIRECTORIES true ${folder}/${name}-*)
  if(NOT unpacked)
    message(STATUS "${name} is not installed; fetching ${url}")
    file(DOWNLOAD ${url} ${folder}/${name}.tar.gz STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(GET status 0 code)
    if(NOT code EQUAL 0)
      message(FATAL_ERROR "${name} is missing and could not be fetched. Install ${package}.")
    endif()
    file(SHA256 ${folder}/${name}.tar.gz found)
    if(NOT found STREQUAL sha256)
      message(FATAL_ERROR "${url} has the SHA-256 ${found}, not ${sha256}. Install ${package}.")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${folder}/${name}.tar.gz DESTINATION ${folder})
    file(GLOB unpacked LIST_DIRECTORIES true ${folder}/${name}-*)
  endif()
  set(${out} ${unpacked} PARENT_SCOPE)
endfunction()

# Sets STRETTO_<folder>_DIR to where <folder>/<header> is. `inside` leads there within a release.
function(stretto_find_header name folder header url sha256 inside package)
  find_path(STRETTO_${folder}_DIR ${folder}/${header})
  set(found ${STRETTO_${folder}_DIR})
  if(found AND CMAKE_CROSSCOMPILING)
    # The headers beside these are for the wrong machine.
    file(COPY ${found}/${folder} DESTINATION ${PROJECT_BINARY_DIR}/headers)
    set(found ${PROJECT_BINARY_DIR}/headers)
  elseif(NOT found)
    stretto_fetch(${name} ${url} ${sha256} ${package} found)
    set(found ${found}/${inside})
  endif()
  set(STRETTO_${folder}_DIR ${found} PARENT_SCOPE)
endfunction()

# Only headers are needed, so that a wheel depends on no library.
macro(stretto_find_headers)
  stretto_find_header(highway hwy highway.h
    https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
    566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e .
    "libhwy-dev (Debian, Ubuntu), highway-devel (Fedora) or libhwy (conda-forge)")
  stretto_find_header(rapidjson rapidjson reader.h
    https://github.com/Tencent/rapidjson/archive/24b5e7a8b27f42fa16b96fc70aade9106cf7102f.tar.gz
    2d2601a82d2d3b7e143a3c8d43ef616671391034bc46891a9816b79cf2d3e7a8 include
    "rapidjson-dev (Debian, Ubuntu), rapidjson-devel (Fedora) or rapidjson (conda-forge)")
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
                    7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
                    "libgmock-dev (Debian, Ubuntu) or gmock-devel (Fedora)" googletest_dir)
    endif()
    set(INSTALL_GTEST OFF)
    set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
    add_subdirectory(${googletest_dir} googletest EXCLUDE_FROM_ALL SYSTEM)
  endif()
endmacro()
