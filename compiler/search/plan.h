// From a graph to a verified program for a set of devices.
#pragma once

#include <memory>

#include "compiler/split/plan_options.h"
#include "runtime/backend.h"
#include "runtime/graph.h"

namespace ortrain {

struct Program;
class Tiling;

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
};

struct Plan {
  std::shared_ptr<const Program> program;
  // If false, the program is the smallest that the planner found, so planned_bytes is the least budget that would do.
  bool fits = true;
  Strategy strategy = Strategy::data;  // Never automatic.
  std::vector<DevicePlan> devices;
  // A line each, for the user: what was chosen and why, what is gathered, recomputed or spilled.
  std::vector<std::string> notes;
  double predicted_seconds = 0;
  // Set if a run goes tile by tile. The program is then that of the fullest round of tiles.
  std::shared_ptr<const Tiling> tiling;
};

// Plans for the back end's devices, in its precision. Inputs and outputs keep their types.
Plan make_plan(const Graph& graph, Backend& backend, const PlanOptions& options);

// Whether some way of sharing out the work fits with nothing recomputed, streamed, spilled or tiled.
bool fits_at_full_speed(const Graph& graph, Backend& backend, const PlanOptions& options);

// The predicted time of a run on the first device alone, if that had all the memory it needed.
double predicted_seconds_alone(const Graph& graph, Backend& backend);

// Throws an Error that names the least budget, unless the plan fits.
void require_fit(const Plan& plan);

}  // namespace ortrain
