// Freshly initialised U-Nets, written as ONNX with channels first and free sizes.
#pragma once

#include <cstdint>
#include <filesystem>

#include "runtime/shape.h"

namespace ortrain {

struct UNetOptions {
  enum class Normalization { none, batch, instance, group };
  enum class Upsampling { transposed, nearest, linear };

  int64_t channels = 1;  // Of the input.
  int64_t classes = 1;   // Channels of the output, which holds logits unless `probabilities`.
  int depth = 4;         // How often the size is halved.
  int64_t filters = 32;  // At full size. They double at each level.
  int dimensions = 2;
  Normalization normalization = Normalization::batch;
  Upsampling upsampling = Upsampling::transposed;
  float dropout = 0;  // After each block.
  bool attention = false;
  bool padded = true;          // Otherwise skips are cropped and the output is smaller than the input.
  bool probabilities = false;  // End in a Sigmoid or, with several classes, a Softmax.
  uint64_t seed = 0;
  // By axis, for pixels or patches that are not cubes: the strides below each level, and the kernels of each level and
  // of the bottom. By default 2 and 3 everywhere. Only for padded networks.
  std::vector<Shape> strides;
  std::vector<Shape> kernels;
};

// Gives the number of parameters. Throws an Error for options that make no sense.
int64_t write_unet(const std::filesystem::path& file, const UNetOptions& options);

}  // namespace ortrain
