// An image seen through a turn, a zoom or a smooth deformation.
#pragma once

#include <array>

#include "data/raster/raster.h"

namespace ortrain::data {

using Matrix = std::array<std::array<double, 3>, 3>;

// Takes a pixel of the result to its place in the source. It acts on the last two or three spatial axes.
struct Warp {
  Shape extent;                    // Of the result along those axes.
  Matrix matrix{};                 // From the result's centre.
  std::array<double, 3> centre{};  // Where that centre lies in the source.
  // Along each axis the knots of a coarse grid over the result move by up to so many pixels, drawn from `key`.
  std::array<double, 3> elastic{};
  uint64_t key = 0;
};

// Nearest neighbours keep the source's coding. The part of the source that the warp reaches is held().
Raster warped(const Raster& image, const Warp& warp, Fill fill, Interpolation interpolation);

}  // namespace ortrain::data
