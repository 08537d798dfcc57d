cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(stretto VERSION ${version} LANGUAGES CXX)

option(STRETTO_TESTS "Build the C++ tests and benchmarks" OFF)
set(STRETTO_SANITIZE "" CACHE STRING "Sanitizers, such as thread or address;undefined")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Unity files then name no absolute path (from CMake 4.0), so ccache serves every checkout.
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)

include(cmake/Dependencies.cmake)
find_package(Threads REQUIRED)
stretto_find_headers()

# Contraction into fused multiply-adds would make the bits depend on the instruction set.
add_compile_options(-Wall -Wextra -ffp-contract=off)
# GCC 12 sees overlaps in std::string's own code, and takes files in a unity build for headers.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-psabi;-Wno-restrict;-Wno-subobject-linkage>")
foreach(sanitizer ${STRETTO_SANITIZE})
  add_compile_options(-fsanitize=${sanitizer} -fno-sanitize-recover=all
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${sanitizer})
endforeach()

# RapidJSON 1.1 adds offsets to a null pointer, which Clang reports.
if(STRETTO_SANITIZE MATCHES fuzzer)
  add_compile_options(-fno-sanitize=pointer-overflow)
endif()

# A few large translation units compile three times as fast as many small ones, and let the
# compiler inline along a call's whole path. A unit takes the folders within its folders too, unless
# a later unit names them. The largest comes first, so that it does not end up running alone.
add_library(stretto_core OBJECT)
set_target_properties(stretto_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(unit "trace" "base;shm" "sched;call;record;status" "comm;group;transport;p2p;coll/shm"
             "bootstrap;transport/net;transport/ucx;coll/hier" "watch" "cuda" "pipeline" "embedding")
  list(GET unit 0 folder)
  string(MAKE_C_IDENTIFIER ${folder} name)
  list(TRANSFORM unit REPLACE ".+" "src/\\0/*.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${unit})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
  target_sources(stretto_core PRIVATE ${sources})
endforeach()
# These gain little from -O3, which takes longer to compile.
foreach(name watch cuda pipeline trace)
  set_source_files_properties(
    ${PROJECT_BINARY_DIR}/CMakeFiles/stretto_core.dir/Unity/unity_${name}_cxx.cxx
    PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2>")
endforeach()
target_sources(stretto_core PRIVATE
  src/kernels/bypass.cpp src/kernels/reduce.cpp src/kernels/rows.cpp src/kernels/parallel.cpp)
if("address" IN_LIST STRETTO_SANITIZE)
  # The same checks as calls: inlined into every vector loop, they take minutes to compile.
  set_source_files_properties(src/kernels/reduce.cpp PROPERTIES COMPILE_OPTIONS
    "$<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0;-Og>")
endif()
target_include_directories(stretto_core PUBLIC include src)
target_include_directories(stretto_core SYSTEM PRIVATE ${STRETTO_hwy_DIR} ${STRETTO_rapidjson_DIR})
target_compile_definitions(stretto_core PUBLIC STRETTO_VERSION="${PROJECT_VERSION}")
target_compile_options(stretto_core PRIVATE -fno-semantic-interposition)
target_link_libraries(stretto_core PUBLIC Threads::Threads)

include(cmake/Cuda.cmake)

add_library(stretto SHARED $<TARGET_OBJECTS:stretto_core>)
add_library(stretto::stretto ALIAS stretto)
target_compile_features(stretto PUBLIC cxx_std_20)
target_include_directories(stretto PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:include>)
target_link_libraries(stretto PRIVATE Threads::Threads)
# Its threads and its exit handler run until the process ends, so it must not be unloaded.
target_link_options(stretto PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)

if(SKBUILD)
  include(cmake/PythonPackage.cmake)
else()
  include(cmake/Mpi.cmake)
  include(cmake/Install.cmake)
endif()

if(STRETTO_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(NOT STRETTO_TESTS STREQUAL gpu)
    add_subdirectory(benchmarks)
  endif()
endif()
