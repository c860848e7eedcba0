find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)

ortrain_folder(training ortrain_models ortrain_executor ortrain_data)
target_link_libraries(ortrain_training PRIVATE absl::crc32c absl::strings nlohmann_json::nlohmann_json ZLIB::ZLIB)
