// Which samples a step takes, and how they become one batch.
#pragma once

#include <mutex>

#include "data/sampling/augment.h"

namespace ortrain::data {

// The samples of every training step follow from the seed and the step's number alone, so a run can go on from any.
// Each epoch takes every sample once. Without a crop, images of like size share a batch.
class TrainingBatches {
 public:
  TrainingBatches(Dataset dataset, int64_t batch, Augmentation augmentation, uint64_t seed);

  int64_t per_epoch() const { return ceil_div(dataset_.size(), batch_); }
  // Steps count from 0 through all epochs. These may be called from any thread.
  std::vector<int64_t> indices(int64_t step) const;
  std::vector<Sample> samples(int64_t step) const;
  // largest_extent(samples(step)), without opening an image.
  Shape extent(int64_t step) const;

 private:
  std::vector<std::vector<int64_t>> arrange(int64_t epoch) const;

  Dataset dataset_;
  int64_t batch_;
  Augmentation augmentation_;
  uint64_t seed_;

  mutable std::mutex mutex_;
  mutable int64_t arranged_epoch_ = -1;
  mutable std::vector<std::vector<int64_t>> arranged_;
};

// For evaluation and inference: indices in groups of at most `batch` that have one extent, so that no result depends on
// its neighbours. Groups come in the order of their first members.
std::vector<std::vector<int64_t>> batches_of_one_size(const std::vector<Shape>& extents, int64_t batch);
std::vector<std::vector<int64_t>> batches_of_one_size(const Dataset& dataset, int64_t batch);

// The smallest extent that holds every sample's input.
Shape largest_extent(const std::vector<Sample>& samples);

// One batch. Inputs are padded by reflection to `input_extent`. Of each target it takes `target_box`, which covers the
// spatial axes; what that has beyond the target is zeros of weight 0. Empty arguments take the samples as they are.
// A scalar target stays a scalar if `scalar_target`.
Sample collate(const std::vector<Sample>& samples, const Shape& input_extent = {}, const Region& target_box = {},
               bool scalar_target = false);

}  // namespace ortrain::data
