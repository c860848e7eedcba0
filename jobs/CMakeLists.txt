find_package(nlohmann_json REQUIRED)

ortrain_folder(jobs ortrain_recipe ortrain_cpu ortrain_cluster)
target_link_libraries(ortrain_jobs PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_compile_definitions(ortrain_jobs PUBLIC ORTRAIN_VERSION="${PROJECT_VERSION}")
