// A few samples as pictures: what the model sees, what it should give, and what it gives now.
#pragma once

#include "training/feed/batch.h"

namespace ortrain {

struct Preview {
  struct Panel {
    std::string title;
    std::string png;
  };

  std::string name;
  int64_t height = 0;
  int64_t width = 0;
  std::vector<Panel> panels;
};

class Previewer {
 public:
  // The model's output with its present weights, as probabilities if it tells classes apart. May give nothing.
  using Predict = std::function<std::optional<Tensor>(const Batch&)>;

  // Shows the middle of each sample, no larger than `crop` if that is given.
  Previewer(const SizeRules& sizes, Examples examples, bool classes, Shape crop, Predict predict);

  // None if the model does not turn images into images.
  std::vector<Preview> draw();

 private:
  Region shown_box(const Shape& extent) const;
  std::optional<Preview> draw(int64_t index);

  const SizeRules& sizes_;
  Examples examples_;
  bool classes_;
  Shape crop_;
  Predict predict_;
};

}  // namespace ortrain
