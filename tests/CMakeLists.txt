file(GLOB_RECURSE support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support OBJECT ${support})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC stretto_core)
if(NOT CMAKE_CROSSCOMPILING AND NOT STRETTO_SANITIZE)
  target_compile_definitions(test_support PUBLIC STRETTO_TESTS_UCX)
endif()
set_target_properties(test_support PROPERTIES UNITY_BUILD ON)

include(cuda/GpuCheck.cmake)
if(STRETTO_TESTS STREQUAL gpu)
  return()
endif()
stretto_find_googletest()
include(GoogleTest)

function(stretto_test name alone)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support stretto_core GTest::gmock_main)
  target_compile_options(${name} PRIVATE -O1)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 180 RUN_SERIAL ${alone})
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
stretto_test(stretto_tests OFF ${sources} cuda/thread_device.cpp)
# On its own, because `make mutants` builds it again and again. Its many threads would
# starve any test beside it.
stretto_test(stretto_properties ON properties.cpp)

add_executable(stretto_soak soak.cpp)
target_link_libraries(stretto_soak PRIVATE test_support stretto_core)

# Without libFuzzer they are only compiled, so that they keep up with the code.
foreach(name record pytorch schedule)
  if(STRETTO_SANITIZE MATCHES fuzzer)
    add_executable(fuzz_${name} fuzz/fuzz_${name}.cpp)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT fuzz/fuzz_${name}.cpp)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE stretto_core)
  target_include_directories(fuzz_${name} PRIVATE .)
endforeach()

if(TARGET stretto_mpi)
  add_executable(across_hosts ../examples/cpp/across_hosts.cpp)
  target_link_libraries(across_hosts PRIVATE stretto_mpi MPI::MPI_CXX)
  add_executable(mpi_program hosts/mpi_program.cpp)
  target_link_libraries(mpi_program PRIVATE stretto_mpi MPI::MPI_CXX)
endif()

find_path(STRETTO_UCX_DIR ucp/api/ucp.h)
if(STRETTO_UCX_DIR AND NOT CMAKE_CROSSCOMPILING)
  add_library(ucx_abi_check OBJECT hosts/ucx_abi_check.cpp)
  target_include_directories(ucx_abi_check SYSTEM PRIVATE ${STRETTO_UCX_DIR})
  target_link_libraries(ucx_abi_check PRIVATE stretto_core)
endif()

include(cuda/Tests.cmake)
