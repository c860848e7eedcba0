// Descent on a model's input, with the weights left alone.
#pragma once

#include "training/feed/examples.h"
#include "training/step/rate_schedule.h"

namespace ortrain {

struct OptimizeOptions {
  std::filesystem::path input;    // All its samples form one batch.
  std::filesystem::path targets;  // If empty, the model's scalar output is minimised.
  std::filesystem::path out;
  NamedPaths further_inputs;
  std::vector<std::filesystem::path> other_inputs;  // Such as the model. `out` may not replace them.
  DataOptions data;
  Objective objective;
  OptimizerOptions optimizer;
  Schedule schedule;
  int64_t steps = 100;
  int64_t history = 10;          // Of L-BFGS.
  int64_t checkpoint_every = 0;  // Steps between writes of `out`; 0 for only at the end.
};

struct OptimizeResult {
  int64_t steps = 0;  // Fewer than were asked for if L-BFGS has converged, or the observer asked to stop.
  double loss = 0;    // Of the last step, before its update.
  double step_seconds = 0;
  Plan plan;
};

// The devices give the gradient, split and budgeted as any step is. The image and the optimiser stay on the host, so
// that no device has to hold all of either.
OptimizeResult optimize(Engine& engine, const OptimizeOptions& options);

}  // namespace ortrain
