ortrain_folder(compiler ortrain_ops)
