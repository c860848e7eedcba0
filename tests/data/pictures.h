// Makes and reads the small files of these tests.
#pragma once

#include <gtest/gtest.h>
#include <tiffio.h>

#include <fstream>
#include <sstream>

#include "data/cases/image_set.h"
#include "data/output/writer.h"
#include "runtime/atomic_file.h"
#include "tests/support/support.h"

namespace ortrain::data {

using Floats = std::vector<float>;
using testing::expect_error;
using testing::random_tensor;
using testing::ScratchFolder;

inline Floats floats_of(const Raster& raster) {
  const Tensor tensor = raster.read();
  return {tensor.floats().begin(), tensor.floats().end()};
}

inline Raster counting(const Shape& shape) {
  Tensor tensor(shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.floats()[i] = i;
  return Raster(tensor);
}

inline std::vector<std::string> save(const std::filesystem::path& file, const Tensor& values,
                                     const OutputOptions& options = {.rendering = Rendering::values}) {
  std::filesystem::create_directories(file.parent_path());
  const auto writer =
      file.extension() == ".npy" ? create_npy(file, values.shape()) : create_image(file, values.shape(), options);
  return write_all(Raster(values), *writer);
}

// One row of 8-bit pixels.
inline void save_row(const std::filesystem::path& file, Floats levels, int64_t channels = 1) {
  for (float& level : levels) level /= 255;
  save(file, Tensor({1, std::ssize(levels) / channels, channels}, levels));
}

struct TiffRecipe {
  uint32_t height, width;
  int samples = 1, bits = 8, photometric = PHOTOMETRIC_MINISBLACK, compression = COMPRESSION_NONE;
  bool planar = false;
  int subfile = 0;
  int format = SAMPLEFORMAT_UINT;
  const char* description = "";
  int first = 0;  // The first byte.
};

// One strip for each plane, whose bytes count up.
inline void write_tiff(const std::filesystem::path& file, const std::vector<TiffRecipe>& pages,
                       const char* mode = "w") {
  TIFF* tiff = TIFFOpen(file.c_str(), mode);
  for (const TiffRecipe& page : pages) {
    for (const auto& [tag, value] : std::vector<std::pair<int, int>>{{TIFFTAG_IMAGELENGTH, page.height},
                                                                     {TIFFTAG_IMAGEWIDTH, page.width},
                                                                     {TIFFTAG_ROWSPERSTRIP, page.height},
                                                                     {TIFFTAG_SAMPLESPERPIXEL, page.samples},
                                                                     {TIFFTAG_BITSPERSAMPLE, page.bits},
                                                                     {TIFFTAG_PHOTOMETRIC, page.photometric},
                                                                     {TIFFTAG_COMPRESSION, page.compression},
                                                                     {TIFFTAG_PLANARCONFIG, page.planar ? 2 : 1},
                                                                     {TIFFTAG_SUBFILETYPE, page.subfile}}) {
      TIFFSetField(tiff, tag, value);
    }
    TIFFSetField(tiff, TIFFTAG_SAMPLEFORMAT, page.format);
    TIFFSetField(tiff, TIFFTAG_IMAGEDESCRIPTION, page.description);
    std::vector<uint8_t> bytes(TIFFStripSize(tiff));
    for (uint32_t strip = 0; strip < TIFFNumberOfStrips(tiff); ++strip) {
      for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = (page.first + strip * bytes.size() + i) % 251;
      TIFFWriteEncodedStrip(tiff, strip, bytes.data(), std::ssize(bytes));
    }
    TIFFWriteDirectory(tiff);
  }
  TIFFClose(tiff);
}

inline Image open_one(const std::filesystem::path& file, const Layout& layout = {}) {
  return open_images(file, layout).at(0).open();
}

inline std::string content_of(const std::filesystem::path& file) {
  return (std::ostringstream() << std::ifstream(file, std::ios::binary).rdbuf()).str();
}

}  // namespace ortrain::data
