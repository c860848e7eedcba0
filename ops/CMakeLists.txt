ortrain_folder(ops ortrain_runtime)
