// Memory and time of a step, from its plan or measured on random data.
#pragma once

#include "jobs/engine.h"
#include "training/feed/batch.h"

namespace ortrain {

enum class Work { train, infer, optimize };

Work parse_work(const std::string& name);

struct ProfileOptions {
  Shape size;  // By default that of the model's example.
  int64_t batch = 1;
  Work work = Work::train;
  Objective objective;
  OptimizerOptions optimizer;
  Mode mode{.batch_statistics = true, .dropout = true};
  int64_t runs = 0;  // Timed steps, after one to warm up.
  bool find_largest = false;
  PlanOptions asked;  // As the user gave them, without what the machine has filled in.
};

// What fits at full speed. Within a budget anything larger still runs, but more slowly.
struct Largest {
  int64_t batch = 0;  // At the given size.
  Shape size;         // At the given batch, in the given proportions; empty if none fits.
  // Likewise, the largest that is estimated to be at most this much slower for what is recomputed, tiled and spilled.
  static constexpr double kMostSlowdown = 1.25;
  Shape quick_size;
  Shape most_tried;
};

// What the fullest machine must have, and what each has.
struct MachineUse {
  int64_t memory_bytes = 0;
  int64_t memory_limit = 0;
  int64_t disk_bytes = 0;
  int64_t disk_limit = 0;
  std::string assumed;  // A sentence on where the limits of machines that are not here come from.

  bool fits() const { return memory_bytes <= memory_limit && disk_bytes <= disk_limit; }
};

struct Profile {
  std::string question;  // "Train on 4 x 512x512 with 2 x t4 in fp16"
  Plan plan;             // It need not fit.
  MachineUse machine;
  int64_t host_bytes = 0;  // The predicted peak resident memory of the process, on the fullest machine.
  std::optional<double> step_seconds;
  std::optional<int64_t> measured_host_bytes;
  Timeline timeline;  // Measured if there is a step_seconds, and else predicted.
  // Of several devices: the predicted time for all the work on one of them, over their summed time.
  std::optional<double> efficiency;
  std::optional<Largest> largest;
  std::vector<std::string> advice;

  bool fits() const { return plan.fits && machine.fits(); }
};

// The graph that the work would run on images of that size.
Graph profiled_graph(Engine& engine, const ProfileOptions& options);
// That graph for Graphviz, after a stage of compilation: imported, training, fused, final or program.
std::string draw_stage(Engine& engine, ProfileOptions options, const std::string& stage);
Profile profile(Engine& engine, const ProfileOptions& options);

}  // namespace ortrain
