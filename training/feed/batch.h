// Samples, padded and cropped into what one run of a model reads.
#pragma once

#include "training/feed/examples.h"
#include "training/feed/run_inputs.h"
#include "training/step/geometry.h"

namespace ortrain {

// The global batch: what was asked for, but no more than there are.
int64_t batch_size(int64_t wanted, int64_t samples);

struct Batch {
  std::vector<data::Raster> inputs;
  data::Raster target;
  data::Raster counted;
  int64_t samples = 0;
  data::Raster weights;
  Region kept;  // As in BatchShape.

  BatchShape shape() const;
  RunInputs run_inputs(const Model& model) const;
};

// A box of the sample's input, which may reach past its edges, and the same part of its further images.
data::Sample inputs_within(const data::Sample& sample, const Region& box);
// The model's inputs for a box of each sample. An empty box takes it as it is.
std::vector<data::Raster> stack_inputs(const Model& model, const std::vector<data::Sample>& samples,
                                       const SharedInputs& shared, const std::vector<Region>& boxes);

// The plain frame, which is empty for an input that is no image. Throws an Error if the extent is above a size that is
// baked into the model.
Frame frame_to_train_in(const SizeRules& sizes, const Shape& extent);

Batch make_batch(const SizeRules& sizes, const std::vector<data::Sample>& samples, const SharedInputs& shared);
Batch whole_batch(const SizeRules& sizes, const Examples& examples);
// Of samples whose inputs were resampled, and whose targets are as in their files.
Batch make_stretched_batch(const SizeRules& sizes, const std::vector<data::Sample>& samples,
                           const SharedInputs& shared);
// The sample with its target and weights at that extent, by nearest neighbour.
data::Sample with_target_extent(data::Sample sample, const Shape& extent);

}  // namespace ortrain
