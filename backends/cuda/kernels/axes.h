// Fewer axes mean fewer divisions in a kernel, and longer runs for its packets.
#pragma once

#include "backends/cuda/device/general.h"

namespace ortrain::cuda {

// Several tensors that are walked together.
struct Walk {
  Shape extents;
  std::vector<Shape> strides;  // For each tensor.

  // Drops axes of extent 1, and joins neighbours that every tensor walks as one. At least one axis is left.
  Walk merged() const;
  StridedAxes axes(size_t tensor) const;
  // Where a tensor has the element with the given row-major index.
  int64_t offset(size_t tensor, int64_t index) const;
};

// Packed strides, but 0 along axes of extent 1.
Shape broadcast_strides(const Shape& shape);

}  // namespace ortrain::cuda
