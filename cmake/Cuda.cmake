# The kernels, where there is an nvcc, as an image inside the library. Nothing links against CUDA:
# the driver is loaded when the kernel is first wanted.
find_program(STRETTO_NVCC nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
option(STRETTO_CUDA "Build the CUDA kernels if nvcc is found" ON)
set_source_files_properties(src/cuda/image.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(STRETTO_CUDA AND STRETTO_NVCC AND NOT STRETTO_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  set(STRETTO_NVCC_COMMAND ${STRETTO_NVCC} -std=c++20 -I${PROJECT_SOURCE_DIR}/src
                           ${PROJECT_SOURCE_DIR}/src/cuda/all_reduce.cu)
  set(image ${PROJECT_BINARY_DIR}/kernels.fatbin)
  add_custom_command(
    OUTPUT ${image}
    COMMAND ${STRETTO_NVCC_COMMAND} -fatbin -o ${image} -gencode=arch=compute_80,code=sm_80
            -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_80,code=compute_80
    DEPENDS src/cuda/all_reduce.cu src/cuda/all_reduce_body.h src/cuda/formats.h src/cuda/region.h
    VERBATIM)
  set_source_files_properties(src/cuda/image.cpp PROPERTIES OBJECT_DEPENDS ${image}
                              COMPILE_DEFINITIONS STRETTO_KERNEL_IMAGE="${image}")
endif()
