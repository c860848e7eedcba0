find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(tomlplusplus REQUIRED)

ortrain_folder(recipe ortrain_training)
target_link_libraries(ortrain_recipe PRIVATE absl::strings nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
