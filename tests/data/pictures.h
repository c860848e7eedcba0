// Makes and reads the small files of these tests.
#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <sstream>

#include "data/image_set.h"
#include "data/writer.h"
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

inline Image open_one(const std::filesystem::path& file, const Layout& layout = {}) {
  return open_images(file, layout).at(0).open();
}

inline std::string content_of(const std::filesystem::path& file) {
  return (std::ostringstream() << std::ifstream(file, std::ios::binary).rdbuf()).str();
}

}  // namespace ortrain::data
