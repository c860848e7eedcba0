#include "training/step/geometry.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"

namespace ortrain {
namespace {

AxisRelation with_ratio(double ratio) {
  if (ratio >= 0.75) return {.up = std::lround(ratio)};
  return {.down = std::lround(1 / ratio)};
}

}  // namespace

Shape spatial_extent(const Shape& batch_shape) { return {batch_shape.begin() + 1, batch_shape.end() - 1}; }

Region shifted(Region region, const Shape& offset) {
  for (size_t axis = 0; axis < region.size(); ++axis) {
    region[axis] = {region[axis].begin + offset[axis], region[axis].end + offset[axis]};
  }
  return region;
}

std::vector<Shape> grid(const std::vector<std::vector<int64_t>>& positions) {
  std::vector<Shape> corners(1);
  for (const std::vector<int64_t>& axis : positions) {
    std::vector<Shape> longer;
    for (const Shape& corner : corners) {
      for (const int64_t position : axis) longer.emplace_back(corner).push_back(position);
    }
    corners = std::move(longer);
  }
  return corners;
}

bool SizeRules::maps_images() const {
  const Port& input = model_.inputs().front();
  const Port& output = model_.outputs().front();
  return input.is_image() && output.is_image() && input.spatial_rank() == output.spatial_rank();
}

// The least valid input extent, and the output's.
std::optional<std::pair<Shape, Shape>> SizeRules::sizes_for(const Shape& at_least) const {
  const std::scoped_lock lock(mutex_);
  if (const auto known = sizes_.find(at_least); known != sizes_.end()) return known->second;
  std::optional<std::pair<Shape, Shape>> sizes;
  if (const std::optional<Shape> output = model_.output_size(at_least)) {
    sizes.emplace(at_least, *output);
  } else if (const std::optional<Shape> size = model_.valid_size(at_least)) {
    sizes.emplace(*size, model_.output_size(*size).value());
  }
  return sizes_[at_least] = sizes;
}

std::vector<AxisRelation> SizeRules::relations() const {
  const std::scoped_lock lock(mutex_);
  if (!relations_) relations_ = find_relations();
  return *relations_;
}

// Two large round sizes tell a change of scale from a margin, and keep rounding in the model out of both.
std::vector<AxisRelation> SizeRules::find_relations() const {
  const Port& input = model_.inputs().front();
  const Shape example = spatial_extent(input.example);
  std::vector<AxisRelation> relations(example.size());
  if (!maps_images() || spatial_extent(model_.outputs().front().example) == example) return relations;
  Shape near = example;
  Shape far = example;
  for (size_t axis = 0; axis < example.size(); ++axis) {
    near[axis] = round_up(example[axis], 64);
    far[axis] = near[axis] + 256;
  }
  const auto [small, small_output] = sizes_for(near).value_or(*sizes_for(example));
  const auto [large, large_output] = sizes_for(far).value_or(std::pair(small, small_output));
  for (size_t axis = 0; axis < example.size(); ++axis) {
    AxisRelation& relation = relations[axis];
    const int64_t growth = large_output[axis] - small_output[axis];
    if (growth > 0) {
      relation = with_ratio(static_cast<double>(growth) / (large[axis] - small[axis]));
    } else if (small[axis] % small_output[axis] == 0 || small_output[axis] % small[axis] == 0) {
      relation = with_ratio(static_cast<double>(small_output[axis]) / small[axis]);
    }
    relation.margin = std::max<int64_t>((relation.scaled(small[axis]) - small_output[axis]) / 2, 0);
  }
  return relations;
}

std::optional<Frame> SizeRules::plain_frame(const Shape& extent) const {
  const auto sizes = sizes_for(extent);
  if (!sizes) return std::nullopt;
  Frame frame{whole(sizes->first), sizes->second, whole(sizes->second)};
  if (!maps_images() || sizes->first == extent) return frame;
  const std::vector<AxisRelation> axes = relations();
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    const int64_t over_image = axes[axis].scaled(extent[axis]) - 2 * axes[axis].margin;
    frame.kept[axis].end = std::clamp<int64_t>(over_image, 1, frame.output[axis]);
  }
  return frame;
}

std::optional<Frame> SizeRules::covering_frame(const Shape& extent) const {
  if (!maps_images()) return plain_frame(extent);
  const std::vector<AxisRelation> axes = relations();
  Shape wanted = extent;
  for (size_t axis = 0; axis < extent.size(); ++axis) wanted[axis] += 2 * axes[axis].input_margin();
  // A model that rounds sizes down needs more than its margins. One whose output never grows cannot cover the image.
  constexpr int kMostTries = 128;
  for (int tries = 0; tries < kMostTries; ++tries) {
    const auto sizes = sizes_for(wanted);
    if (!sizes) return std::nullopt;
    Frame frame{.output = sizes->second};
    for (size_t axis = 0; axis < extent.size(); ++axis) {
      const int64_t before = axes[axis].input_margin();
      frame.input.push_back({-before, sizes->first[axis] - before});
      frame.kept.push_back({0, axes[axis].scaled(extent[axis])});
      if (frame.kept[axis].end > frame.output[axis]) wanted[axis] = sizes->first[axis] + 1;
    }
    if (contains(whole(frame.output), frame.kept)) return frame;
  }
  return plain_frame(extent);
}

Frame SizeRules::window() const { return plain_frame(spatial_extent(model_.inputs().front().example)).value(); }

std::string SizeRules::why_baked_in() const {
  for (const SizeRule& rule : model_.size_rules()) {
    if (!rule.baked_in.empty())
      return text("the model takes only {}: {}", to_string(shape_of(window().input)), rule.baked_in);
  }
  return text("the model takes no size above {}", to_string(shape_of(window().input)));
}

}  // namespace ortrain
