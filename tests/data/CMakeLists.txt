find_package(GIF REQUIRED)
find_package(TIFF REQUIRED)
find_package(ZLIB REQUIRED)
ortrain_tests(data ortrain_data GIF::GIF TIFF::TIFF ZLIB::ZLIB)

# For ./run fuzz images.
add_executable(fuzz_images EXCLUDE_FROM_ALL fuzz_images.cpp)
target_link_libraries(fuzz_images PRIVATE ortrain_data)
target_link_options(fuzz_images PRIVATE -fsanitize=fuzzer)
