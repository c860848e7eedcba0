ortrain_folder(runtime fmt::fmt Threads::Threads)
target_include_directories(ortrain_runtime PUBLIC ${PROJECT_SOURCE_DIR})
