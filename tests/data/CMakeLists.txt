find_package(GIF REQUIRED)
find_package(TIFF REQUIRED)
ortrain_tests(data ortrain_data GIF::GIF TIFF::TIFF)
