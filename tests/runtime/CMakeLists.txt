ortrain_tests(runtime)
