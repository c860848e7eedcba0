// Prediction by overlapping windows, blended.
#pragma once

#include "jobs/step_cache.h"
#include "training/feed/batch.h"

namespace ortrain {

class SlidingWindow {
 public:
  using Rows = std::function<void(const Region& region, const float* elements)>;

  // With `stretch_to`, the result gets that extent, and is held whole meanwhile.
  SlidingWindow(Engine& engine, data::Sample sample, SharedInputs shared, Frame window, double overlap,
                Shape stretch_to);

  Shape output_shape() const;
  // Of its fullest run.
  InferenceShape shape_of_run(int64_t batch) const;
  int64_t held_bytes() const;
  // Writes whole rows in their order, on the calling thread and in every process.
  void run(StepCache<InferenceShape>& steps, int64_t batch, bool may_stop, const Rows& write) const;

 private:
  // The windows along one axis of the output.
  struct Axis {
    int64_t extent = 0;
    std::vector<int64_t> starts;
    std::vector<float> weights;  // Across a window.
    std::vector<float> totals;   // Of all windows, across the extent.
  };

  static Axis lay_out(int64_t extent, int64_t window, int64_t alignment, double overlap);
  Shape blended_shape() const;
  Batch batch_at(std::span<const Shape> corners) const;
  // Holds one row of windows at a time, and writes what no later window touches.
  void slide(StepCache<InferenceShape>& steps, int64_t batch, bool may_stop, const Rows& write) const;
  Tensor predict(StepCache<InferenceShape>& steps, std::span<const Shape> corners) const;
  void blend(const float* window, const Shape& corner, Tensor& band) const;

  Engine& engine_;
  data::Sample sample_;
  SharedInputs shared_;
  Frame window_;
  Shape stretch_to_;
  std::vector<AxisRelation> relations_;
  std::vector<Axis> axes_;
};

}  // namespace ortrain
