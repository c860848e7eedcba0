// One picture, volume or tensor as its file stores it, and its way to a model's input.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "data/raster/raster.h"

namespace ortrain::data {

using Colour = std::array<uint8_t, 3>;

// Where an image lies in the world or in the patient. Outputs of the same size inherit it.
struct WorldPlace {
  struct GeoTag {
    uint32_t tag = 0;
    std::string bytes;
  };
  std::vector<GeoTag> geo_tags;
  std::string nifti_header;
  int64_t nifti_slice = 0;  // Where in that header's volume the image begins.
};

struct Image {
  std::string name;      // For messages: the file, and the page if it has several.
  Raster stored;         // Upright, without alpha, not yet scaled. With a palette, its indices.
  float full_scale = 1;  // The stored value that means 1: 255, 65535, or 1 where nothing is scaled.
  std::vector<Colour> palette;
  bool integers = true;
  bool one_bit = false;
  bool lossy = false;
  bool is_tensor = false;  // From a .npy file or from memory, and so meant for the model as it is.
  int64_t held_bytes = 0;  // What keeping it open takes.
  std::shared_ptr<const WorldPlace> placement;
};

// Palette expanded, and divided by the full scale.
Raster values_of(const Image& image);

struct Preparation {
  int64_t channels = 0;     // The model's, to which grey and colour are adapted; 0 keeps the image's.
  std::vector<float> mean;  // One value, or one a channel.
  std::vector<float> std;
  Shape resize;                      // An extent, or empty.
  std::optional<float> replace_nan;  // Without it, reading a value that is not finite is an error.
};

// The two halves of prepare(), between which augmentation goes: values, channels and size; then mean and deviation.
Raster adapted(const Image& image, const Preparation& preparation);
Raster standardised(const Raster& image, const Preparation& preparation);
// What the model is fed. Tensors are never rescaled, so they get no mean and deviation.
Raster prepare(const Image& image, const Preparation& preparation);

}  // namespace ortrain::data
