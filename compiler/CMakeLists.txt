ortrain_folder(compiler ortrain_ops)
# A deep network in a budget has thousands of passes to weigh.
target_compile_options(ortrain_compiler PRIVATE -O2)
