find_package(GIF REQUIRED)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(TIFF REQUIRED)
find_package(ZLIB REQUIRED)

ortrain_folder(data ortrain_runtime)
target_link_libraries(ortrain_data PRIVATE GIF::GIF JPEG::JPEG PNG::PNG TIFF::TIFF ZLIB::ZLIB)

# Every pixel passes through these.
set_source_files_properties(formats/bytes.cpp raster/image.cpp raster/raster.cpp raster/resize.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)
