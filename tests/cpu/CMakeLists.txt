find_package(hwy CONFIG REQUIRED)

ortrain_tests(cpu ortrain_cpu ortrain_op_cases hwy::hwy)
