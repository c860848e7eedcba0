if(NOT TARGET ortrain_cuda)
  add_custom_target(gpu_tests COMMAND ${CMAKE_COMMAND} -E echo "This needs nvcc, cuDNN and NCCL: see docs/gpu.md."
                              COMMAND ${CMAKE_COMMAND} -E false)
  add_custom_target(ortrain_cuda_stand_in)
  return()
endif()

add_subdirectory(stand_in)

# The tests in any_gpu/ go into two programs: cuda_tests runs them on the stand-in, and gpu_tests on real GPUs.
file(GLOB sources CONFIGURE_DEPENDS any_gpu/*.cpp)
add_library(ortrain_any_gpu_tests OBJECT ${sources})
target_link_libraries(ortrain_any_gpu_tests PUBLIC ortrain_op_cases ortrain_test_steps ortrain_jobs)
target_include_directories(ortrain_any_gpu_tests SYSTEM
                           PUBLIC $<TARGET_PROPERTY:ortrain_cuda_host,INTERFACE_SYSTEM_INCLUDE_DIRECTORIES>)
target_compile_options(ortrain_any_gpu_tests PRIVATE -O0)

ortrain_tests(cuda ortrain_any_gpu_tests ortrain_cuda_stand_in)
# It takes about as long as all the others together, so it starts first.
set_tests_properties(cuda PROPERTIES COST 1000)

add_executable(gpu_tests gpu_main.cpp)
target_link_libraries(gpu_tests PRIVATE ortrain_any_gpu_tests ortrain_cuda GTest::gtest)
add_test(NAME gpu COMMAND gpu_tests --gtest_brief=1)
set_tests_properties(gpu PROPERTIES SKIP_RETURN_CODE 77)

find_package(Python COMPONENTS Interpreter)
if(Python_FOUND AND NOT ORTRAIN_SANITIZE)
  add_test(NAME cuda_train COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/train_test.py)
  set_tests_properties(cuda_train PROPERTIES ENVIRONMENT
                       "ORTRAIN=$<TARGET_FILE:ortrain_command>;STAND_IN=$<TARGET_FILE:ortrain_cuda_stand_in>")
endif()

# cuDNN leaks while it plans without a driver, mostly from a module that is unloaded by the end, so that no suppression
# can name it.
set_tests_properties(cuda gpu PROPERTIES ENVIRONMENT_MODIFICATION ASAN_OPTIONS=path_list_append:detect_leaks=0)

add_test(NAME wide_accesses COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/wide_accesses.sh $CACHE{CUDAToolkit_NVCC_EXECUTABLE}
                                    -I${PROJECT_SOURCE_DIR} -I${ORTRAIN_DEPENDENCY_PREFIX}include)
