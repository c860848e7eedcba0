ortrain_tests(launcher ortrain_cluster)

find_program(ORTRAIN_MPIRUN mpirun)
find_package(Python COMPONENTS Interpreter)
if(TARGET ortrain_mpi AND ORTRAIN_MPIRUN AND Python_FOUND AND NOT ORTRAIN_SANITIZE)
  add_test(NAME cluster COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/ranks_test.py)
  set_tests_properties(cluster PROPERTIES ENVIRONMENT "ORTRAIN=$<TARGET_FILE:ortrain_command>;MPIRUN=${ORTRAIN_MPIRUN}")
  if(TARGET ortrain_cuda)
    set_property(TEST cluster APPEND PROPERTY ENVIRONMENT "STAND_IN=$<TARGET_FILE:ortrain_cuda_stand_in>"
                                                          "MPI_PLUGIN=$<TARGET_FILE:ortrain_mpi>")
  endif()
endif()
