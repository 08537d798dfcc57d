# The evidence for the CUDA code that needs no GPU.
stretto_test(stretto_kernel_runs OFF cuda/kernel_runs.cpp)

# stretto_broken_kernel(NAME FROM TO [FROM TO]): the kernel with this text replaced must fail.
function(stretto_broken_kernel name)
  set(original ${PROJECT_SOURCE_DIR}/src/cuda/all_reduce_body.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  while(ARGN)
    list(POP_FRONT ARGN from to)
    string(REPLACE ${from} ${to} text "${text}")
  endwhile()
  file(GENERATE OUTPUT broken/${name}/cuda/all_reduce_body.h CONTENT "${text}")
  add_executable(${name} cuda/kernel_runs.cpp)
  target_include_directories(${name} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/broken/${name} .)
  target_link_libraries(${name} PRIVATE stretto_core GTest::gmock_main)
  add_dependencies(stretto_kernel_runs ${name})
  # Through `env`, because CTest counts an abort as a failure, whatever was printed.
  add_test(NAME CudaKernel.FailsWith_${name} COMMAND ${CMAKE_COMMAND} -E env $<TARGET_FILE:${name}>
           --gtest_filter=*BitsOfTheCpu --gtest_throw_on_failure)
  set_tests_properties(CudaKernel.FailsWith_${name} PROPERTIES TIMEOUT 120
    ENVIRONMENT TSAN_OPTIONS=halt_on_error=1 PASS_REGULAR_EXPRESSION "data race|wrong value")
endfunction()

if(STRETTO_SANITIZE STREQUAL thread)
  stretto_broken_kernel(a_relaxed_flag "machine_.store_release(" "machine_.store_relaxed(")
  stretto_broken_kernel(only_block_0_signalling "flags[block_]" "flags[0]"
                        "machine_.store_release(" "if (block_ == 0) machine_.store_release(")
  stretto_broken_kernel(one_buffer "block_ + epoch_ % 2" "block_")
endif()

if(STRETTO_NVCC_COMMAND)
  add_test(NAME CudaKernel.CompilesAsIntended
           COMMAND ${CMAKE_COMMAND} "-DNVCC=${STRETTO_NVCC_COMMAND}" -P ${CMAKE_CURRENT_LIST_DIR}/check_ptx.cmake)
  set_tests_properties(CudaKernel.CompilesAsIntended PROPERTIES TIMEOUT 180)
endif()
if(CUDAToolkit_FOUND)
  add_library(abi_check OBJECT cuda/abi_check.cpp)
  target_link_libraries(abi_check PRIVATE stretto_core CUDA::toolkit)
endif()
