find_package(GIF REQUIRED)
find_package(JPEG REQUIRED)
find_package(OpenJPEG CONFIG REQUIRED)
find_package(PNG REQUIRED)
find_package(TIFF REQUIRED)
find_package(ZLIB REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(pugixml CONFIG REQUIRED)
find_package(utf8proc CONFIG REQUIRED)
find_package(zstd CONFIG REQUIRED)
find_library(BLOSC_LIBRARY blosc REQUIRED)
find_path(BLOSC_INCLUDE_DIR blosc.h REQUIRED)

ortrain_folder(data ortrain_runtime)
target_include_directories(ortrain_data SYSTEM PRIVATE ${BLOSC_INCLUDE_DIR})
target_link_libraries(ortrain_data PRIVATE GIF::GIF JPEG::JPEG openjp2 PNG::PNG TIFF::TIFF ZLIB::ZLIB ${BLOSC_LIBRARY}
                      absl::crc32c hwy::hwy nlohmann_json::nlohmann_json pugixml::pugixml utf8proc::utf8proc
                      zstd::libzstd_shared)

# Every pixel passes through these. The math flag changes no result; it lets loops with comparisons be vectorised.
set_source_files_properties(formats/bytes.cpp raster/image.cpp raster/moves.cpp raster/raster.cpp raster/resize.cpp
                            raster/statistics.cpp raster/vectors.cpp raster/warp.cpp sampling/lighting.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
set_source_files_properties(raster/vectors.cpp PROPERTIES COMPILE_DEFINITIONS
  "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES|HWY_EMU128|HWY_SCALAR)")
