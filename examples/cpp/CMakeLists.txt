cmake_minimum_required(VERSION 3.25)
project(squares LANGUAGES CXX)

# Either -DCMAKE_PREFIX_PATH=where/ortrain/is/installed, or -DORTRAIN_GIT_URL=... to build it along with this.
if(ORTRAIN_GIT_URL)
  include(FetchContent)
  set(ORTRAIN_GIT_TAG main CACHE STRING "A branch, a tag or a commit")
  FetchContent_Declare(ortrain GIT_REPOSITORY ${ORTRAIN_GIT_URL} GIT_TAG ${ORTRAIN_GIT_TAG})
  FetchContent_MakeAvailable(ortrain)
else()
  find_package(ortrain 0.1 REQUIRED)
endif()

add_executable(squares squares.cpp)
target_link_libraries(squares PRIVATE ortrain::ortrain)
