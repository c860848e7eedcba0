// resized() of raster.h, one axis after another.
#include <algorithm>
#include <cmath>

#include "data/raster/raster.h"
#include "runtime/error.h"

namespace ortrain::data {
namespace {

// A triangle about the centre of each new pixel, as wide as the larger of the old and the new pixel.
struct AxisFilter {
  int64_t size;  // Of the source.
  double scale;  // Source pixels for each new one.

  double centre(int64_t index) const { return (index + 0.5) * scale; }
  double radius() const { return std::max(scale, 1.0); }

  Range taps(int64_t index) const {
    const auto edge = [&](double side) {
      return static_cast<int64_t>(std::floor(centre(index) + side * radius() + 0.5));
    };
    return intersect(Range{edge(-1), edge(1)}, Range{0, size});
  }

  std::vector<float> weights(int64_t index) const {
    const Range range = taps(index);
    std::vector<float> result;
    float sum = 0;
    for (int64_t tap = range.begin; tap < range.end; ++tap) {
      sum += result.emplace_back(1 - std::abs(tap + 0.5 - centre(index)) / radius());
    }
    for (float& weight : result) weight /= sum;
    return result;
  }
};

Raster resized_along(const Raster& source, size_t axis, int64_t size) {
  Shape shape = source.shape();
  const AxisFilter filter{shape[axis], static_cast<double>(shape[axis]) / size};
  shape[axis] = size;
  const auto needs = [=](Region region) {
    region[axis] = {filter.taps(region[axis].begin).begin, filter.taps(region[axis].end - 1).end};
    return region;
  };
  const auto compute = [=](const Region& region, const Region& box, const float* from, float* to) {
    const int64_t inner = packed_strides(shape_of(region))[axis];
    const int64_t lines = element_count(region) / (region[axis].size() * inner);
    std::fill_n(to, element_count(region), 0.F);
    for (int64_t index = region[axis].begin; index < region[axis].end; ++index) {
      const std::vector<float> weights = filter.weights(index);
      const int64_t first = filter.taps(index).begin - box[axis].begin;
      for (int64_t line = 0; line < lines; ++line) {
        float* sum = to + (line * region[axis].size() + index - region[axis].begin) * inner;
        const float* tap = from + (line * box[axis].size() + first) * inner;
        for (float weight : weights) {
          for (int64_t i = 0; i < inner; ++i) sum[i] += weight * *tap++;
        }
      }
    }
  };
  return derived(source, shape, needs, compute);
}

}  // namespace

Raster resized(const Raster& image, const Shape& extent, Interpolation interpolation) {
  if (extent.size() != image.extent().size() || std::ranges::any_of(extent, [](int64_t side) { return side < 1; })) {
    fail("cannot resize an image of size {} to {}. Give one positive size for each axis, height first.",
         to_string(image.extent()), to_string(extent));
  }
  if (extent == image.extent()) return image;
  if (interpolation == Interpolation::nearest) {
    const Shape shape = with_channels(extent, image.channels());
    return picked(image, shape, [shape, from = image.shape()](size_t axis, int64_t index) {
      return nearest_index(index, from[axis], shape[axis]);
    });
  }
  Raster result = image;
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    if (extent[axis] != result.shape()[axis]) result = resized_along(result, axis, extent[axis]);
  }
  return result;
}

}  // namespace ortrain::data
