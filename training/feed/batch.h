// Samples, padded and cropped into what one run of a model reads.
#pragma once

#include "training/feed/examples.h"
#include "training/feed/run_inputs.h"
#include "training/step/geometry.h"

namespace ortrain {

// The global batch: what was asked for, but no more than there are.
int64_t batch_size(int64_t wanted, int64_t samples);

// For each of the model's inputs, its samples; or for a shared one, its whole value.
struct InputSamples {
  std::vector<data::Raster> samples;
  data::Raster shared;
};

struct Batch {
  std::vector<data::Raster> inputs;
  data::Raster target;
  data::Raster counted;
  int64_t samples = 0;

  BatchShape shape() const;
  RunInputs run_inputs(const Model& model) const;
};

std::vector<InputSamples> further_samples(const std::vector<FurtherInput>& further,
                                          const std::vector<int64_t>& indices);

// The model's inputs for samples of the first and of further inputs. Images like the first are cut to their
// sample's box, if that is not empty.
std::vector<data::Raster> stack_inputs(const Model& model, const std::vector<data::Raster>& first,
                                       const std::vector<InputSamples>& further, const std::vector<Region>& boxes);

// The plain frame, which is empty for an input that is no image. Throws an Error if the extent is above a size that is
// baked into the model.
Frame frame_to_train_in(const SizeRules& sizes, const Shape& extent);

Batch make_batch(const SizeRules& sizes, const std::vector<data::Sample>& samples,
                 const std::vector<InputSamples>& further);
Batch whole_batch(const SizeRules& sizes, const Examples& examples);
// One batch, or for a baked-in size one for each of the windows that tile the samples.
std::vector<Batch> make_tiled_batches(const SizeRules& sizes, const std::vector<data::Sample>& samples,
                                      const std::vector<InputSamples>& further);

}  // namespace ortrain
