// Where predictions go, by region.
#pragma once

#include "data/cases/image_set.h"
#include "data/output/writer.h"

namespace ortrain {

// Shapes are channels-last.
class Destination {
 public:
  virtual ~Destination() = default;

  // Before any work: whose results will come, and how they are to be shown.
  virtual void expect(const data::ImageSet& /*items*/, const data::OutputOptions& /*look*/) {}
  // How many results may be under way together.
  virtual int64_t most_at_once() const { return INT64_MAX; }
  // For the result of one item. The writer is finished when that is complete.
  virtual std::shared_ptr<data::Writer> open(int64_t item, const Shape& shape, const data::Image& source) = 0;
  // For an output, such as a scalar, that belongs to all items together.
  virtual std::shared_ptr<data::Writer> open_common(const Shape& shape) = 0;
  // After the last writer has finished. May return warnings.
  virtual std::vector<std::string> finish() = 0;
};

}  // namespace ortrain
