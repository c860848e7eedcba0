// The batches of a training run, and how they fall into steps and epochs.
#pragma once

#include "data/sampling/batches.h"
#include "jobs/train.h"
#include "training/feed/batch.h"

namespace ortrain {

struct TrainingBatch {
  Batch batch;
  int64_t number = 0;          // From 0, through all epochs.
  OptimizerControls controls;  // All but the learning rate.
};

// Everything follows from the options and a batch's number, so a run can go on from any step.
class TrainingFeed {
 public:
  TrainingFeed(const Engine& engine, const Examples& examples, const TrainOptions& options);

  int64_t batch_size() const { return batch_size_; }
  int64_t steps_per_epoch() const { return ceil_div(batches_.per_epoch(), accumulate_); }
  int64_t first_batch_of(int64_t step) const;
  // Of the first epoch, by its pixels.
  int64_t largest_batch() const;
  // May be called from any thread.
  TrainingBatch load(int64_t number) const;

 private:
  const Engine& engine_;
  const Examples& examples_;
  int64_t batch_size_;
  int64_t accumulate_;
  data::TrainingBatches batches_;
  // By position among the further inputs: those that are images, which are cropped and moved with the first.
  std::map<size_t, data::TrainingBatches> further_images_;
};

}  // namespace ortrain
