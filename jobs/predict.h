// Runs a model over images and delivers its first output by region.
#pragma once

#include "data/output/writer.h"
#include "training/feed/examples.h"

namespace ortrain {

struct PredictOptions {
  ImageOptions images;
  NamedPaths further_inputs;
  std::optional<int64_t> batch;
  bool probabilities = false;  // In place of the output as it is.
  // Whether a model whose output is smaller than its input gets enough padding to predict every pixel.
  bool cover_images = true;
  double overlap = 0.5;  // Of neighbouring windows, for a model with a baked-in size.
};

// Where results go. Shapes are channels-last.
class Destination {
 public:
  virtual ~Destination() = default;

  // For the result of one item. The writer is finished when that is complete.
  virtual std::shared_ptr<data::Writer> open(int64_t item, const Shape& shape, const data::Image& source) = 0;
  // For an output, such as a scalar, that belongs to all items together.
  virtual std::shared_ptr<data::Writer> open_common(const Shape& shape) = 0;
  // After the last writer has finished. May return warnings.
  virtual std::vector<std::string> finish() = 0;
};

void predict(Engine& engine, const data::ImageSet& items, const PredictOptions& options, Destination& destination);

}  // namespace ortrain
