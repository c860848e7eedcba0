find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(tomlplusplus REQUIRED)

ortrain_folder(recipe ortrain_training)
target_link_libraries(ortrain_recipe PRIVATE absl::strings nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
# This runs once a command, and takes half as long to compile this way.
target_compile_options(ortrain_recipe PRIVATE -O0)
