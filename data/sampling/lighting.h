// The augmentations that change an image's values and leave its pixels where they are.
#pragma once

#include "data/sampling/augment.h"
#include "data/sampling/dice.h"

namespace ortrain::data {

// `values` are those of Circumstances.
Raster relit(const Raster& image, const Augmentation& wanted, const std::vector<Moments>& values, Dice dice);

}  // namespace ortrain::data
