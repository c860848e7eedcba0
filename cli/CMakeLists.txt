find_package(CLI11 REQUIRED)

# All of the command but its main(), so that tests can call it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(ortrain_cli STATIC ${sources})
target_link_libraries(ortrain_cli PUBLIC ortrain_jobs PRIVATE CLI11::CLI11)

add_executable(ortrain_command main.cpp)
set_target_properties(ortrain_command PROPERTIES OUTPUT_NAME ortrain)
target_link_libraries(ortrain_command PRIVATE ortrain_cli)
add_dependencies(product ortrain_command)
