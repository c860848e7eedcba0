#include "backends/cuda/kernels/axes.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain::cuda {

Walk Walk::merged() const {
  Walk result{{}, std::vector<Shape>(strides.size())};
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] == 1) continue;
    bool joins = !result.extents.empty();
    for (size_t i = 0; i < strides.size(); ++i) {
      joins = joins && result.strides[i].back() == strides[i][axis] * extents[axis];
    }
    if (!joins) {
      result.extents.push_back(1);
      for (Shape& steps : result.strides) steps.push_back(0);
    }
    result.extents.back() *= extents[axis];
    for (size_t i = 0; i < strides.size(); ++i) result.strides[i].back() = strides[i][axis];
  }
  return result.extents.empty() ? Walk{{1}, std::vector<Shape>(strides.size(), {0})} : result;
}

StridedAxes Walk::axes(size_t tensor) const {
  StridedAxes axes{.rank = static_cast<int>(extents.size())};
  check(extents.size() <= std::size(axes.extents), "a tensor of {} has too many axes", to_string(extents));
  std::ranges::copy(extents, axes.extents);
  std::ranges::copy(strides[tensor], axes.strides);
  return axes;
}

int64_t Walk::offset(size_t tensor, int64_t index) const {
  int64_t result = 0;
  for (size_t axis = extents.size(); axis-- > 0; index /= extents[axis]) {
    result += index % extents[axis] * strides[tensor][axis];
  }
  return result;
}

Shape broadcast_strides(const Shape& shape) {
  Shape strides = packed_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

}  // namespace ortrain::cuda
