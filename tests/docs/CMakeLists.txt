if(TARGET ortrain_python AND NOT ORTRAIN_SANITIZE)
  add_test(NAME docs COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run_examples.sh ${PROJECT_BINARY_DIR})
endif()
