if(NOT TARGET ortrain_cuda)
  return()
endif()

add_subdirectory(stand_in)

# The tests in any_gpu/ go into two programs: cuda_tests runs them on the stand-in, and gpu_tests on real GPUs.
file(GLOB sources CONFIGURE_DEPENDS any_gpu/*.cpp)
add_library(ortrain_any_gpu_tests OBJECT ${sources})
target_link_libraries(ortrain_any_gpu_tests PUBLIC ortrain_op_cases)
target_include_directories(ortrain_any_gpu_tests SYSTEM
                           PUBLIC $<TARGET_PROPERTY:ortrain_cuda_host,INTERFACE_SYSTEM_INCLUDE_DIRECTORIES>)
target_compile_options(ortrain_any_gpu_tests PRIVATE -O0)

ortrain_tests(cuda ortrain_any_gpu_tests ortrain_cuda_stand_in)
