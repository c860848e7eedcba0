ortrain_folder(executor ortrain_ops)
