// Memory and time of a step, from its plan or measured on random data.
#pragma once

#include "training/batch.h"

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
};

struct Profile {
  Plan plan;               // It need not fit.
  int64_t host_bytes = 0;  // The predicted peak resident memory of the process.
  std::optional<double> step_seconds;
};

// The graph that the work would run on images of that size.
Graph profiled_graph(Engine& engine, const ProfileOptions& options);
Profile profile(Engine& engine, const ProfileOptions& options);

}  // namespace ortrain
