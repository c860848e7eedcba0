find_package(ZLIB REQUIRED)
ortrain_folder(training ortrain_models ortrain_compiler ortrain_data ortrain_jobs)
target_link_libraries(ortrain_training PRIVATE ZLIB::ZLIB)
