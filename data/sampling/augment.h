// Random crops and changes of an image and its target together.
#pragma once

#include "data/cases/dataset.h"

namespace ortrain::data {

// Amounts are the most, either way. Turns, rotation and shear act on the last two spatial axes.
struct Augmentation {
  Shape crop;  // An extent, or empty. A smaller image is padded, and the padding does not count.
  bool flip_columns = false;
  bool flip_rows = false;  // And the depth of a volume.
  bool quarter_turns = false;
  float rotation = 0;  // Degrees.
  float shift = 0;     // A share of the side.
  float shear = 0;     // Degrees.
  float zoom = 0;      // The scale is from 1 - zoom to 1 + zoom.
  Fill fill = Fill::reflect;
  float brightness = 0;  // Added.
  float contrast = 0;    // The factor is from 1 - contrast to 1 + contrast.
  float noise = 0;       // A standard deviation.

  // The value of --augment: "flip,rot90,rotate=15,zoom,fill=nearest". Leaves `crop` empty.
  static Augmentation parse(std::string_view list);
  static std::string_view help();
};

// A draw from the standard normal distribution; see runtime/random.h.
float gaussian(uint64_t key, uint64_t counter);

// The same key gives the same sample. Geometry changes the target only if that is an image too.
Sample augmented(const Sample& sample, const Augmentation& augmentation, bool target_is_mask, uint64_t key);

}  // namespace ortrain::data
