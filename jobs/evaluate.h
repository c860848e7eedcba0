// Loss and metrics over a data set, with no update.
#pragma once

#include "training/feed/batch.h"

namespace ortrain {

// Keeps its plans, for validating again and again.
class Evaluator {
 public:
  // Plans the largest batch at once, so that one that does not fit is an Error now.
  Evaluator(Engine& engine, Examples examples, const Objective& objective, std::optional<int64_t> batch,
            bool quiet = false);

  // With the engine's present weights. The loss is the mean of the batches', weighted by the positions that count.
  // Throws Interrupted if the observer asks to stop, unless `to_the_end`.
  Scores run(bool to_the_end = false);

 private:
  std::vector<Batch> load(int64_t group) const;

  Engine& engine_;
  Examples examples_;
  std::vector<std::vector<int64_t>> groups_;
  StepCache<BatchShape> steps_;
};

}  // namespace ortrain
