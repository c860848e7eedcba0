find_package(ZLIB REQUIRED)
ortrain_folder(training ortrain_models ortrain_executor ortrain_cpu ortrain_cluster ortrain_data)
target_link_libraries(ortrain_training PRIVATE ZLIB::ZLIB ${CMAKE_DL_LIBS})
