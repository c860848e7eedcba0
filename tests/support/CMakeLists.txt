ortrain_folder(test_support ortrain_runtime GTest::gtest)
