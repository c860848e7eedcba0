#include "data/raster/warp.h"

#include <algorithm>
#include <cmath>

#include "data/raster/vectors.h"
#include "runtime/random.h"

namespace ortrain::data {
namespace {

constexpr int kCells = 4;  // Of the elastic grid, along each axis.
constexpr int kKnots = kCells + 1;

using Index = std::array<int64_t, 3>;

// The warp's arithmetic. Places are counted from a whole pixel near its centre, which keeps floats precise.
class Field {
 public:
  explicit Field(Warp warp) : warp_(std::move(warp)), axes_(static_cast<int>(warp_.extent.size())) {
    for (int axis = 0; axis < axes_; ++axis) anchor_[axis] = static_cast<int64_t>(std::floor(warp_.centre[axis]));
  }

  int axes() const { return axes_; }
  int64_t anchor(int axis) const { return anchor_[axis]; }

  // The pixels from which a box of the result is interpolated.
  Region reach(const Region& box) const {
    Region reached;
    for (int axis = 0; axis < axes_; ++axis) {
      double low = warp_.centre[axis] - anchor_[axis];
      double high = low;
      for (int along = 0; along < axes_; ++along) {
        const double ends[] = {term(axis, along, box[along].begin), term(axis, along, box[along].end - 1)};
        low += std::ranges::min(ends);
        high += std::ranges::max(ends);
      }
      const auto [least, most] = bend_within(axis, box);
      reached.push_back(
          {static_cast<int64_t>(std::floor(low + least)) - 1, static_cast<int64_t>(std::floor(high + most)) + 3});
    }
    return reached;
  }

  // What the columns add to the places of any row.
  std::vector<float> column_terms(int axis, Range columns) const {
    std::vector<float> terms;
    for (int64_t x = columns.begin; x < columns.end; ++x) terms.push_back(static_cast<float>(term(axis, axes_ - 1, x)));
    return terms;
  }

  // The places along one axis of the row that begins at `start`.
  void place_row(int axis, const Index& start, const std::vector<float>& column_terms, float* places) const {
    double row = warp_.centre[axis] - anchor_[axis];
    for (int along = 0; along + 1 < axes_; ++along) row += term(axis, along, start[along]);
    std::ranges::transform(column_terms, places, [base = static_cast<float>(row)](float x) { return base + x; });
    if (warp_.elastic[axis] == 0) return;
    const std::array<float, kKnots> knots = knots_of_row(axis, start);
    for (size_t i = 0; i < column_terms.size(); ++i) places[i] += between(knots, start[axes_ - 1] + i);
  }

 private:
  double term(int axis, int along, int64_t index) const {
    return warp_.matrix[axis][along] * (index - (warp_.extent[along] - 1) / 2.0);
  }

  // The cell of an index, and the share of that cell's far knot.
  std::pair<int, float> cell_of(int along, int64_t index) const {
    const float place = (index + 0.5F) * kCells / warp_.extent[along];
    const int cell = std::min(static_cast<int>(place), kCells - 1);
    const float t = place - cell;
    return {cell, t * t * (3 - 2 * t)};
  }

  std::array<float, kKnots> knots_of_row(int axis, const Index& start) const {
    std::array<float, kKnots> knots{};
    for (int corner = 0; corner < 1 << (axes_ - 1); ++corner) {
      auto weight = static_cast<float>(warp_.elastic[axis]);
      int row = axis;
      for (int along = 0; along + 1 < axes_; ++along) {
        const auto [cell, share] = cell_of(along, start[along]);
        const int far = corner >> along & 1;
        weight *= far == 1 ? share : 1 - share;
        row = row * kKnots + cell + far;
      }
      for (int knot = 0; knot < kKnots; ++knot)
        knots[knot] += weight * (2 * uniform(warp_.key, row * kKnots + knot) - 1);
    }
    return knots;
  }

  float between(const std::array<float, kKnots>& knots, int64_t column) const {
    const auto [cell, share] = cell_of(axes_ - 1, column);
    return knots[cell] + share * (knots[cell + 1] - knots[cell]);
  }

  // Within a cell the bend only rises or falls along each axis, so its extremes lie at ends and beside knots.
  std::pair<float, float> bend_within(int axis, const Region& box) const {
    if (warp_.elastic[axis] == 0) return {0, 0};
    std::array<std::vector<int64_t>, 3> stops = {{{0}, {0}, {0}}};
    for (int along = 0; along < axes_; ++along) {
      stops[along].clear();
      for (int knot = 0; knot < kKnots; ++knot) {
        const int64_t index = knot * warp_.extent[along] / kCells;
        stops[along].push_back(std::clamp(index, box[along].begin, box[along].end - 1));
      }
    }
    std::vector<float> bends;
    for (const int64_t first : stops[0]) {
      for (const int64_t second : stops[axes_ == 3 ? 1 : 2]) {
        const std::array<float, kKnots> knots = knots_of_row(axis, {first, second});
        for (const int64_t column : stops[axes_ - 1]) bends.push_back(between(knots, column));
      }
    }
    // A stop may lie a pixel beside its knot.
    const auto slack = static_cast<float>(warp_.elastic[axis] * 3 * kCells / std::ranges::min(warp_.extent));
    return {std::ranges::min(bends) - slack, std::ranges::max(bends) + slack};
  }

  Warp warp_;
  int axes_;
  Index anchor_{};
};

// Fills a box of the result, row by row, from one patch.
char* sample_box(const Field& field, const Region& box, const Patch& patch, Interpolation interpolation, char* to) {
  const int axes = field.axes();
  const int64_t count = box.back().size();
  std::array<std::vector<float>, 3> terms;
  std::vector<float> places(axes * count);
  Places starts{};
  for (int axis = 0; axis < axes; ++axis) {
    terms[axis] = field.column_terms(axis, box.back());
    starts[axis] = &places[axis * count];
  }
  const bool linear = interpolation == Interpolation::linear;
  const Range planes = axes == 3 ? box[0] : Range{0, 1};
  for (int64_t z = planes.begin; z < planes.end; ++z) {
    for (int64_t y = box[axes - 2].begin; y < box[axes - 2].end; ++y) {
      const Index start = axes == 3 ? Index{z, y, box[2].begin} : Index{y, box[1].begin};
      for (int axis = 0; axis < axes; ++axis) field.place_row(axis, start, terms[axis], &places[axis * count]);
      linear ? sample_linear(patch, starts, count, reinterpret_cast<float*>(to))
             : sample_nearest(patch, starts, count, to);
      to += count * patch.channels * (linear ? sizeof(float) : patch.coding.bytes());
    }
  }
  return to;
}

}  // namespace

Raster warped(const Raster& image, const Warp& warp, Fill fill, Interpolation interpolation) {
  const Field field(warp);
  const int axes = field.axes();
  const size_t first = image.extent().size() - axes;
  Shape shape = image.shape();
  std::ranges::copy(warp.extent, shape.begin() + first);
  const auto moving = [=](const Region& region) { return Region(region.begin() + first, region.end() - 1); };

  const Region reached = field.reach(whole(warp.extent));
  Region surroundings = whole(image.extent());
  for (int axis = 0; axis < axes; ++axis)
    surroundings[first + axis] = {field.anchor(axis) + reached[axis].begin, field.anchor(axis) + reached[axis].end};

  const auto needs = [=](Region region) {
    const Region part = intersect(field.reach(moving(region)), reached);
    for (int axis = 0; axis < axes; ++axis)
      region[first + axis] = {part[axis].begin - reached[axis].begin, part[axis].end - reached[axis].begin};
    return region;
  };
  const Coding coding = image.coding();
  const auto compute = [=](const Region& region, const Region& part, const void* from, void* to) {
    const Shape strides = packed_strides(shape_of(part));
    Patch patch{.coding = coding, .channels = static_cast<int>(part.back().size()), .axes = axes};
    for (int axis = 0; axis < axes; ++axis) {
      patch.origin[axis] = static_cast<int32_t>(reached[axis].begin + part[first + axis].begin);
      patch.strides[axis] = static_cast<int32_t>(strides[first + axis] * coding.bytes());
    }
    auto* next = static_cast<char*>(to);
    for (int64_t at = 0; at < element_count(part); at += strides[first] * part[first].size()) {
      patch.elements = static_cast<const char*>(from) + at * coding.bytes();
      next = sample_box(field, moving(region), patch, interpolation, next);
    }
  };
  return derived(held(window(image, surroundings, fill)), shape,
                 interpolation == Interpolation::linear ? Coding{} : coding, needs, compute);
}

}  // namespace ortrain::data
