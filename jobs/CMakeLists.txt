ortrain_folder(jobs ortrain_training ortrain_executor ortrain_cpu ortrain_cluster)
target_link_libraries(ortrain_jobs PRIVATE ${CMAKE_DL_LIBS})
