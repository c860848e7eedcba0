# Only the pinned dependencies are bundled.
if(EXISTS ${ORTRAIN_DEPENDENCY_PREFIX}/conda-meta AND NOT ORTRAIN_SANITIZE)
  add_test(NAME installed COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh installed ${PROJECT_BINARY_DIR})
endif()
