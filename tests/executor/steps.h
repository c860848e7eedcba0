// Training steps to plan and run in tests, and ways to compare their results.
#pragma once

#include "executor/session.h"

namespace ortrain::testing {

struct Step {
  Graph graph;
  NamedTensors variables;
  NamedTensors inputs;
};

struct UNetShape {
  int64_t batch = 2;
  int64_t height = 24;
  int64_t width = 16;
  int64_t channels = 4;
  int levels = 2;
  bool train = true;
  bool batch_statistics = true;
  bool has_inputs = true;  // A step that is only planned needs none, and may be vast.
};

// A classic U-Net. Training adds a squared error and a Dice term, and momentum; the variables' changes are then the
// gradients. Its layers are named "down0/conv1" and so on, and its outputs "loss" or "prediction".
Step unet_step(const UNetShape& shape);

// A random network of all the primitives, at a random size, with the same loss and optimiser. Narrow types tip maxima
// and rectifiers, so it can be had without those.
Step random_step(uint64_t seed, bool has_kinks = true, int64_t least_batch = 1);

std::unique_ptr<Backend> cpu_devices(int count);

// The outputs of the last of `runs` runs, and how much each variable changed in all.
NamedTensors outcome(const Step& step, Backend& backend, const Plan& plan, int runs = 1);
NamedTensors outcome(const Step& step, int devices, const PlanOptions& options);
// The same from the reference evaluator, node by node, with none of the executor's passes.
NamedTensors plain_outcome(const Step& step);

void expect_same_outcome(const NamedTensors& got, const NamedTensors& expected, double tolerance = 2e-4);

}  // namespace ortrain::testing
