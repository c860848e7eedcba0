// The batches of a training run, and how they fall into steps and epochs.
#pragma once

#include "data/sampling/batches.h"
#include "training/feed/batch.h"

namespace ortrain {

struct StepBatches {
  std::vector<Batch> batches;  // Whose gradients accumulate.
  int64_t first_number = 0;    // Counted from 0, through all epochs.
  bool ends_epoch = false;
};

class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Absent for an iterable that does not tell its length.
  virtual std::optional<int64_t> steps_per_epoch() const = 0;
  // A batch of each size that is known to come.
  virtual std::vector<Batch> specimens() const = 0;
  // Steps count from 0, and are asked for in order. After one that `is_last`, nothing more is taken from an iterable.
  virtual StepBatches batches_of(int64_t step, bool is_last) = 0;
};

struct Pacing {
  int64_t accumulate = 1;
  std::optional<int64_t> epoch_batches;  // By default one pass.
};

// Everything follows from the seed and a step's number, so a run can go on from any step.
std::unique_ptr<BatchSource> draw_batches(const SizeRules& sizes, const Examples& examples, int64_t batch,
                                          const data::Augmentation& augmentation, data::Sampling sampling,
                                          uint64_t seed, Pacing pacing);
// As the caller of the library makes them.
std::unique_ptr<BatchSource> take_batches(const SizeRules& sizes, const OpenData& data, Pacing pacing);

}  // namespace ortrain
