#pragma once

#include <filesystem>
#include <optional>

#include "compiler/split/plan_options.h"
#include "runtime/backend.h"

namespace ortrain {

// Where and how a model runs.
struct ExecutionOptions {
  // "cuda:0", "cpu:1", or a described GPU such as "h100". None: every GPU, else one CPU device on all cores.
  std::vector<std::string> devices;
  std::optional<Precision> precision;  // By default fp32, or tf32 on GPUs that have it.
  bool direct_convolutions = false;
  bool autotune = false;
  bool nondeterministic = false;
  int threads = 0;  // 0 for every core.
  PlanOptions plan;
  std::filesystem::path spill_directory;
  bool log_placement = false;  // The observer hears where every variable lives.
};

}  // namespace ortrain
