// From a graph to a verified program for a set of devices.
#pragma once

#include <memory>

#include "compiler/split/plan_options.h"
#include "runtime/backend.h"
#include "runtime/graph.h"

namespace ortrain {

struct Program;

struct DevicePlan {
  std::string name;
  int64_t budget_bytes = 0;
  int64_t planned_bytes = 0;  // The arena.
  int64_t host_bytes = 0;     // For the input's ring, staging and spills; pinned for a GPU.
  int64_t disk_bytes = 0;
  int64_t sent_bytes = 0;  // To other devices, in one run.
  int64_t host_calls = 0;  // Launches, replays, copies, collectives and event calls, in one run.
  double flops = 0;
  int64_t moved_bytes = 0;  // Read and written in its own memory in one run, staging included.
  // Its part of the input, along the samples and each spatial axis. No axes if it is idle.
  Region box;
  // If it runs in tiles: how many its finest pass has, and their extents.
  int64_t tiles = 0;
  Shape tile;
};

struct Plan {
  std::shared_ptr<const Program> program;
  // If false, the program is the smallest that the planner found, so planned_bytes is the least budget that would do.
  bool fits = true;
  Strategy strategy = Strategy::data;  // Never automatic.
  Shape mesh;                          // How many devices lie along each spatial axis.
  std::vector<DevicePlan> devices;
  // A line each, for the user: what was chosen and why, what is gathered, recomputed or spilled.
  std::vector<std::string> notes;
  std::string obstacle;  // One of them, if the plan is too large or slow and a layer is to blame.
  double predicted_seconds = 0;
};

// Plans for the back end's devices, in its precision. Inputs and outputs keep their types.
Plan make_plan(const Graph& graph, Backend& backend, const PlanOptions& options);

// The largest share of its budget that a device would take with nothing recomputed or tiled, in the leanest way of
// sharing out the work. It is exact near 1, and else an estimate.
double fullness_at_full_speed(const Graph& graph, Backend& backend, const PlanOptions& options);
// About how many times longer a run takes within the budgets than with none; infinite if it does not fit.
double estimated_slowdown(const Graph& graph, Backend& backend, const PlanOptions& options);

// The predicted time of a run on the first device alone, if that had all the memory it needed.
double predicted_seconds_alone(const Graph& graph, Backend& backend);

// Throws an Error that names the least budget, unless the plan fits.
void require_fit(const Plan& plan);

}  // namespace ortrain
