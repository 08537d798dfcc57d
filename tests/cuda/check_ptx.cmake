# Run with NVCC set to the command that compiles the kernel.
foreach(architecture 80 90)
  execute_process(COMMAND ${NVCC} -arch=sm_${architecture} -cubin -Xptxas=-v -o kernel.cubin
                  ERROR_VARIABLE report COMMAND_ERROR_IS_FATAL ANY)
  if(NOT report MATCHES " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
    message(FATAL_ERROR "the kernel uses local memory on sm_${architecture}: ${report}")
  endif()
endforeach()
execute_process(COMMAND ${NVCC} -arch=sm_90 -ptx -o kernel.ptx COMMAND_ERROR_IS_FATAL ANY)
file(READ kernel.ptx ptx)
foreach(wanted "st\\.release\\.sys" "ld\\.acquire\\.sys" "ld[.a-z]*\\.v4\\.[ub]32" "st[.a-z]*\\.v4\\.[ub]32")
  if(NOT ptx MATCHES ${wanted})
    message(FATAL_ERROR "the PTX has no ${wanted}")
  endif()
endforeach()
# Peers' data must not come through the read-only cache, and denormals must not be flushed.
if(ptx MATCHES "ld\\.global\\.nc|\\.ftz")
  message(FATAL_ERROR "the PTX has ${CMAKE_MATCH_0}")
endif()
