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
  // Shows the middle of each sample, no larger than `crop` if that is given.
  Previewer(Engine& engine, Examples examples, const Loss& loss, Shape crop, const Plan& training);

  // With the engine's present weights. None if the model does not turn images into images, or runs in several
  // processes.
  std::vector<Preview> draw();

 private:
  Region shown_box(const Shape& extent) const;
  std::optional<Preview> draw(int64_t index);

  Engine& engine_;
  Examples examples_;
  bool classes_;
  Shape crop_;
  StepCache<InferenceShape> steps_;
};

}  // namespace ortrain
