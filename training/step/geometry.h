// How an image of any size meets a model that takes only some, and where the output lies on it.
#pragma once

#include <mutex>

#include "models/model.h"

namespace ortrain {

// Along one axis, output position o lies over input position (o + margin) * down / up.
struct AxisRelation {
  int64_t up = 1;
  int64_t down = 1;
  int64_t margin = 0;  // What unpadded convolutions take off each side.

  int64_t scaled(int64_t extent) const { return ceil_div(extent * up, down); }
  int64_t input_margin() const { return ceil_div(margin * down, up); }
};

// One way to run the model on an image.
struct Frame {
  Region input;  // In the image's coordinates. What reaches past its edges is padding.
  Shape output;  // The extent of the model's output.
  Region kept;   // The part of the output that lies over the image.
};

// Extents are those of the first input and the first output. May be used from several threads.
class SizeRules {
 public:
  explicit SizeRules(const Model& model) : model_(model) {}

  const Model& model() const { return model_; }
  // Whether input and output are both images, with as many axes.
  bool maps_images() const;
  // Pads at the far ends only. Nothing if the image is larger than a size that is baked into the model.
  std::optional<Frame> plain_frame(const Shape& extent) const;
  // Pads on all sides as need be, so that the output covers the whole image.
  std::optional<Frame> covering_frame(const Shape& extent) const;
  // The frame of the size that the model was exported at.
  Frame window() const;
  std::vector<AxisRelation> relations() const;
  // Names the node that fixes the size.
  std::string why_baked_in() const;

 private:
  std::vector<AxisRelation> find_relations() const;
  std::optional<std::pair<Shape, Shape>> sizes_for(const Shape& at_least) const;

  const Model& model_;
  mutable std::recursive_mutex mutex_;
  mutable std::optional<std::vector<AxisRelation>> relations_;
  mutable std::map<Shape, std::optional<std::pair<Shape, Shape>>> sizes_;
};

// The spatial extents of [N, spatial..., C].
Shape spatial_extent(const Shape& batch_shape);
Region shifted(Region region, const Shape& offset);
// Every choice of one position along each axis, the last axis changing fastest.
std::vector<Shape> grid(const std::vector<std::vector<int64_t>>& positions);

}  // namespace ortrain
