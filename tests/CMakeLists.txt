find_package(GTest REQUIRED)

# ortrain_tests(NAME LIBRARY...): the program NAME_tests, made of the current folder's *_test.cpp files.
function(ortrain_tests name)
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  add_executable(${name}_tests ${sources})
  target_link_libraries(${name}_tests PRIVATE ortrain_test_support GTest::gtest_main ${ARGN})
  if(NOT ORTRAIN_SANITIZE)
    target_compile_options(${name}_tests PRIVATE -O0)
  endif()
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(file ${folders})
  cmake_path(GET file PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
