# The program that needs a GPU. STRETTO_TESTS=gpu builds it without GoogleTest.
if(STRETTO_NVCC_COMMAND)
  find_package(CUDAToolkit QUIET)
endif()
if(CUDAToolkit_FOUND)
  add_executable(stretto_gpu_check cuda/gpu_check.cpp)
  target_link_libraries(stretto_gpu_check PRIVATE test_support stretto_core CUDA::cudart_static)
endif()
