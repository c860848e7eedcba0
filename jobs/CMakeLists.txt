find_package(nlohmann_json REQUIRED)

ortrain_folder(jobs ortrain_recipe ortrain_cpu ortrain_cluster)
target_link_libraries(ortrain_jobs PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_compile_definitions(ortrain_jobs PUBLIC ORTRAIN_VERSION="${PROJECT_VERSION}")

# These wait for people, and take half as long to compile this way.
file(GLOB answers CONFIGURE_DEPENDS answers/*.cpp export/*.cpp)
set_source_files_properties(${answers} PROPERTIES COMPILE_OPTIONS -O0)
