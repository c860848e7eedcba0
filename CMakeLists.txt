cmake_minimum_required(VERSION 3.25)
project(ortrain VERSION 0.1.0 LANGUAGES C CXX)

option(ORTRAIN_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(ORTRAIN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(ORTRAIN_PYTHON "Build the Python module" OFF)

include(cmake/Dependencies.cmake)
include(cmake/Settings.cmake)

# What users run. Folders add their programs and plug-ins to it.
add_custom_target(product)

foreach(folder runtime ops models compiler executor backends/cpu backends/cuda backends/cluster data training recipe jobs
               cli api)
  add_subdirectory(${folder})
endforeach()

if(ORTRAIN_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/Install.cmake)

if(ORTRAIN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
