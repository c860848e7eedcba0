// Which samples a step takes, and how they become one batch.
#pragma once

#include <mutex>

#include "data/sampling/augment.h"
#include "data/sampling/spots.h"

namespace ortrain::data {

struct Sampling {
  int64_t per_epoch = 0;      // Batches. With 0 an epoch takes every sample once.
  float foreground = 0;       // The share of the crops that are centred on a class other than the background.
  bool labelled_only = true;  // Every crop holds a pixel that counts, and samples with none are left out.
};

// The samples of every training step follow from the seed and the step's number alone, so a run can go on from any.
// Every sample is taken once before any is taken again. Without a crop, images of like size share a batch.
class TrainingBatches {
 public:
  TrainingBatches(Dataset dataset, int64_t batch, Augmentation augmentation, uint64_t seed, Sampling sampling = {});

  int64_t per_epoch() const { return sampling_.per_epoch > 0 ? sampling_.per_epoch : per_pass(); }
  // Every size of batch comes among so many first steps.
  int64_t steps_with_every_size() const { return fills_batches() ? 1 : per_pass(); }
  // Steps count from 0 through all epochs. These read nothing, and may be called from any thread.
  std::vector<int64_t> indices(int64_t step) const;
  std::vector<Sample> samples(int64_t step) const;
  // largest_extent(samples(step))
  Shape extent(int64_t step) const;

 private:
  using Batches = std::vector<std::vector<int64_t>>;

  // Crops fill every batch of an epoch of a given length, with several of one sample if need be.
  bool fills_batches() const { return sampling_.per_epoch > 0 && !augmentation_.crop.empty(); }
  int64_t per_pass() const { return ceil_div(std::ssize(members_), batch_); }
  void find_spots();
  Batches arrange(int64_t pass) const;
  const Batches& arranged(int64_t pass) const;
  Circumstances circumstances(int64_t index, int64_t drawn, Dice dice) const;

  Dataset dataset_;
  int64_t batch_;
  Augmentation augmentation_;
  uint64_t seed_;
  Sampling sampling_;
  std::vector<int64_t> members_;
  std::vector<Spots> spots_;  // For each sample of the data set, if crops are steered.

  mutable std::mutex mutex_;
  mutable int64_t arranged_pass_ = -1;
  mutable Batches arranged_;
};

// For evaluation and inference: indices in groups of at most `batch` that have one extent, so that no result depends on
// its neighbours. Groups come in the order of their first members.
std::vector<std::vector<int64_t>> batches_of_one_size(const std::vector<Shape>& extents, int64_t batch);
std::vector<std::vector<int64_t>> batches_of_one_size(const Dataset& dataset, int64_t batch);

// The smallest extent that holds every sample's input.
Shape largest_extent(const std::vector<Sample>& samples);

// One batch. Inputs are padded by reflection to `input_extent`. Of each target it takes `target_box`, which covers the
// spatial axes; what that has beyond the target is zeros of weight 0. Empty arguments take the samples as they are.
// Further inputs are left out. A scalar target stays a scalar if `scalar_target`.
Sample collate(const std::vector<Sample>& samples, const Shape& input_extent = {}, const Region& target_box = {},
               bool scalar_target = false);

}  // namespace ortrain::data
