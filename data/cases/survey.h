// What a data set holds, as it was found before the first step.
#pragma once

#include "data/cases/task.h"
#include "data/raster/pixel_type.h"
#include "data/raster/statistics.h"

namespace ortrain::data {

struct Survey {
  struct Case {
    Shape extent;                 // As in the file.
    std::vector<double> spacing;  // For each axis, in the file's unit. Empty if it has none.
    std::vector<Moments> values;  // By channel, scaled and no more.
  };

  std::vector<Case> cases;
  PixelType pixels;  // Of the first image, and in colour if any is.
  // By channel, without no-data: as they are scaled; after --normalize; and after --mean and --std too.
  std::vector<Moments> values;
  std::vector<Moments> normalised;
  std::vector<Moments> inputs;
  Moments targets;  // If they are values.
  // Of the pixels that count, those of each class, with background and foreground for a single output; or of each
  // label.
  std::vector<double> class_shares;
  double counted_share = 1;  // Of all pixels, those that are neither ignored nor no-data.
};

}  // namespace ortrain::data
