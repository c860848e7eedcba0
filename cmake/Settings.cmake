set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# Most of the code plans and parses, and compiles much faster at -O1. Folders with hot loops ask for more.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-sign-compare;-Wno-missing-field-initializers>"
                    "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>")
if(ORTRAIN_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-g1>")
  add_link_options("$<$<LINK_LANGUAGE:CXX>:-fsanitize=address,undefined>")
endif()

find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

# conda-forge's libraries need the libstdc++ that came with them, which may be newer than the compiler's own.
cmake_path(SET ORTRAIN_DEPENDENCY_PREFIX NORMALIZE "${fmt_DIR}/../../..")
if(EXISTS ${ORTRAIN_DEPENDENCY_PREFIX}/conda-meta)
  string(APPEND CMAKE_CXX_STANDARD_LIBRARIES " ${ORTRAIN_DEPENDENCY_PREFIX}lib/libstdc++.so.6")
  set(OpenMP_gomp_LIBRARY ${ORTRAIN_DEPENDENCY_PREFIX}lib/libgomp.so.1 CACHE FILEPATH "The OpenMP that oneDNN uses")
  list(APPEND CMAKE_BUILD_RPATH ${ORTRAIN_DEPENDENCY_PREFIX}lib)
endif()

# ortrain_folder(NAME LIBRARY...): the static library ortrain_NAME, made of every source below the current folder.
function(ortrain_folder name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(ortrain_${name} STATIC ${sources})
  target_link_libraries(ortrain_${name} PUBLIC ${ARGN})
endfunction()
