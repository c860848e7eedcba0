ortrain_folder(runtime fmt::fmt Threads::Threads)
target_include_directories(ortrain_runtime PUBLIC ${PROJECT_SOURCE_DIR})
# Planning calls its functions on shapes and graphs millions of times.
target_compile_options(ortrain_runtime PRIVATE -O2)
