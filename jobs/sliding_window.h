// Prediction on an image larger than a size that is baked into the model: overlapping windows, blended.
#pragma once

#include "data/output/writer.h"
#include "jobs/step_cache.h"
#include "training/feed/batch.h"

namespace ortrain {

class SlidingWindow {
 public:
  SlidingWindow(Engine& engine, data::Sample sample, SharedInputs shared, double overlap);

  Shape output_shape() const;
  // Holds one row of windows at a time, and writes what no later window touches.
  void run(StepCache<InferenceShape>& steps, int64_t batch, data::Writer& writer) const;

 private:
  // The windows along one axis of the output.
  struct Axis {
    int64_t extent = 0;
    std::vector<int64_t> starts;
    std::vector<float> weights;  // Across a window.
    std::vector<float> totals;   // Of all windows, across the extent.
  };

  static Axis lay_out(int64_t extent, int64_t window, int64_t alignment, double overlap);
  Tensor predict(StepCache<InferenceShape>& steps, std::span<const Shape> corners) const;
  void blend(const float* window, const Shape& corner, Tensor& band) const;

  Engine& engine_;
  data::Sample sample_;
  SharedInputs shared_;
  Frame window_;
  std::vector<AxisRelation> relations_;
  std::vector<Axis> axes_;
};

}  // namespace ortrain
