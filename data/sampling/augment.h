// Random crops and changes of an image and all that goes with it.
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
  float tilt = 0;      // Degrees, out of the plane of a volume's slices.
  float shift = 0;     // A share of the side.
  float shear = 0;     // Degrees.
  float zoom = 0;      // The scale is from 1 - zoom to 1 + zoom.
  float elastic = 0;   // A share of the side.
  Fill fill = Fill::reflect;
  float blur = 0;        // A Gaussian's deviation, in pixels.
  float hue = 0;         // A share of the colour circle.
  float gamma = 0;       // The power is from 1 / (1 + gamma) to 1 + gamma.
  float brightness = 0;  // Added.
  float contrast = 0;    // The factor is from 1 - contrast to 1 + contrast.
  float noise = 0;       // A standard deviation.
  // Whether these two count in deviations of the images, as they do where no amount is given.
  bool brightness_is_relative = false;
  bool noise_is_relative = false;

  // The value of --augment: "flip,rot90,rotate=15,zoom,fill=nearest". Leaves `crop` empty.
  static Augmentation parse(std::string_view list);
  static std::string_view help();
};

// What an augmentation is told of the data. All of it may be left out.
struct Circumstances {
  std::vector<Moments> values;  // Of all images, by channel.
  std::vector<double> spacing;
  // Moves a crop that was drawn blindly, within an image that is at least as large.
  std::function<Region(const Region& crop, const Shape& extent)> steer;
};

// The same key gives the same sample. Geometry changes the target and further inputs only if they are images too.
Sample augmented(const Sample& sample, const Augmentation& augmentation, bool target_is_mask, uint64_t key,
                 const Circumstances& circumstances = {});

// Where the targets are the images themselves, noise is what makes the task. Validation then gets as much as training
// does, in draws that never change.
Dataset with_noise_of(const Dataset& training, const Augmentation& augmentation, const Dataset& validation);

}  // namespace ortrain::data
