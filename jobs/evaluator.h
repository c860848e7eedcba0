// Loss and metrics over a data set, with no update.
#pragma once

#include "jobs/step_cache.h"
#include "training/feed/batch.h"

namespace ortrain {

// Keeps its plans, for validating again and again.
class Evaluator {
 public:
  // Plans its sizes at once, and adds them to the demands.
  Evaluator(Engine& engine, OpenData data, const Recipe& recipe, Demands& demands);

  // With the engine's present weights. Validation goes on to its end; other work throws Interrupted if asked to stop.
  Scores run();

 private:
  std::vector<Batch> batches_of(const Examples& examples, const std::vector<int64_t>& indices) const;
  void for_each_batch(const std::function<void(const Batch&, const std::string& name)>& visit) const;

  Engine& engine_;
  OpenData data_;
  bool validates_;
  std::vector<std::vector<int64_t>> groups_;
  StepCache<BatchShape> steps_;
};

}  // namespace ortrain
