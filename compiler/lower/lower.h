// Turns a placed and staged graph into instructions over buffers.
#pragma once

#include <cmath>

#include "compiler/lower/builder.h"
#include "compiler/split/tiles.h"
#include "compiler/split/twins.h"

namespace ortrain {

struct LoweringOptions {
  // Spend memory on speed: kernels keep their transformed filters, inputs are uploaded a run ahead, and boxes are
  // kept together with their halos.
  bool generous = true;
  int64_t workspace_limit = INT64_MAX;
  // The program will be reordered so that other work fills its waits. For that, weight gradients are cut into pieces
  // of about this much arithmetic.
  bool fills_waits = false;
  double filler_flops = HUGE_VAL;
};

// What kernels' workspaces should stay below when a program is to take about `peak` bytes.
int64_t frugal_workspace(double peak);

// The buffers have no offsets yet, and the instructions no waits.
Program lower(const Graph& graph, const GraphAxes& axes, const Placement& of_all, const Staging& staging,
              Backend& backend, const LoweringOptions& options, const Twins& twins = {});

}  // namespace ortrain
