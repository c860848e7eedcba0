// The one training loop, for files, arrays and iterables.
#pragma once

#include "jobs/evaluator.h"
#include "jobs/run_keeper.h"
#include "training/feed/batch_source.h"

namespace ortrain {

struct TrainResult {
  enum class End { finished, stopped_early, interrupted };

  End end = End::finished;
  int64_t steps = 0;
  double loss = 0;          // Of the last step, before its update.
  double step_seconds = 0;  // The median.
  double data_wait = 0;     // The share of the steps' time for which the devices waited for their input.
  Plan plan;                // Of the largest batch.
  std::vector<EpochRecord> history;
};

struct TrainingParts {
  const Recipe& recipe;
  Engine& engine;
  BatchSource& source;
  StepCache<BatchShape>& steps;
  RunKeeper& keeper;
  const RunStart& start;
  std::function<Scores()> validate;  // May be empty.
  std::function<double(const Scores&)> cost_of;
};

// Saves at the end, and after any failure that leaves the weights sound.
TrainResult run_training_loop(const TrainingParts& parts);

}  // namespace ortrain
