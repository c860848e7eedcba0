#include "data/raster/place.h"

#include <algorithm>
#include <cmath>

namespace ortrain::data {
namespace {

// Headers are rounded, and tools disagree on whether an origin is a pixel's corner or its centre.
constexpr double kPixelsOfTolerance = 0.9;

double length(const Triple& step) { return std::hypot(step[0], step[1], step[2]); }
double dot(const Triple& a, const Triple& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

// Which of x, y and z a spatial axis of the image is.
size_t direction_of(const WorldPlace& place, size_t axis, size_t axes) {
  return place.reversed ? axis : axes - 1 - axis;
}

Triple sides_of(const Shape& extent) {
  Triple sides = {1, 1, 1};
  std::copy(extent.rbegin(), extent.rend(), sides.begin());
  return sides;
}

}  // namespace

Triple Affine::operator()(const Triple& index) const {
  Triple place = origin;
  for (int along = 0; along < 3; ++along) {
    for (int i = 0; i < 3; ++i) place[i] += steps[along][i] * index[along];
  }
  return place;
}

Triple Affine::spacing() const { return {length(steps[0]), length(steps[1]), length(steps[2])}; }

Affine Grid::within(const Affine& other) const {
  Affine result{other.steps, other(shift)};
  for (int along = 0; along < 3; ++along) {
    for (double& part : result.steps[along]) part *= scale[along];
  }
  return result;
}

std::vector<double> WorldPlace::spacing(size_t axes) const {
  std::vector<double> sizes;
  for (size_t axis = 0; frame != Frame::none && axes <= 3 && axis < axes; ++axis)
    sizes.push_back(affine().spacing()[direction_of(*this, axis, axes)]);
  return sizes;
}

WorldPlace WorldPlace::slice(int64_t index) const {
  WorldPlace result = *this;
  result.grid.shift[2] += grid.scale[2] * index;
  return result;
}

WorldPlace WorldPlace::coarser(const std::vector<double>& factors) const {
  WorldPlace result = *this;
  for (size_t axis = 0; factors.size() <= 3 && axis < factors.size(); ++axis) {
    const size_t along = direction_of(*this, axis, factors.size());
    result.grid.shift[along] += grid.scale[along] * (factors[axis] - 1) / 2;
    result.grid.scale[along] *= factors[axis];
  }
  return result;
}

std::optional<Overlay> lay_over(const WorldPlace& moved, const Shape& moved_extent, const WorldPlace& fixed,
                                const Shape& fixed_extent) {
  const Affine from = moved.affine();
  const Affine to = fixed.affine();
  const Triple from_sides = sides_of(moved_extent);
  const Triple to_sides = sides_of(fixed_extent);
  const int axes = static_cast<int>(fixed_extent.size());
  Overlay overlay;
  std::array<int, 3> partner = {0, 1, 2};
  std::array<bool, 3> backwards{};
  for (int along = axes - 1; along >= 0; --along) {
    const auto likeness = [&](const Triple& step) { return std::abs(dot(step, to.steps[along])) / length(step); };
    partner[along] = std::ranges::max_element(from.steps, {}, likeness) - from.steps.begin();
    backwards[along] = dot(from.steps[partner[along]], to.steps[along]) < 0;
    overlay.permutation.push_back(axes - 1 - partner[along]);
    if (backwards[along] && to_sides[along] > 1) overlay.flips.push_back(axes - 1 - along);
  }
  if (!std::ranges::is_permutation(partner, std::array{0, 1, 2})) return std::nullopt;

  // The outer corners of the two must meet. Along an axis with one pixel, its centre stands for both.
  for (int corner = 0; corner < 8; ++corner) {
    Triple in_from{};
    Triple in_to{};
    for (int along = 0; along < axes; ++along) {
      if (to_sides[along] == 1) continue;
      const bool far = (corner >> along & 1) == 1;
      in_to[along] = far ? to_sides[along] - 0.5 : -0.5;
      in_from[partner[along]] = far != backwards[along] ? from_sides[partner[along]] - 0.5 : -0.5;
    }
    Triple gap = from(in_from);
    for (int i = 0; i < 3; ++i) gap[i] -= to(in_to)[i];
    for (const Triple& step : to.steps) {
      if (std::abs(dot(gap, step)) > kPixelsOfTolerance * dot(step, step)) return std::nullopt;
    }
  }
  return overlay;
}

}  // namespace ortrain::data
