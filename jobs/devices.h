// From the names of devices to a back end.
#pragma once

#include <filesystem>
#include <optional>

#include "compiler/split/plan_options.h"
#include "runtime/plugin.h"
#include "training/report/observer.h"

namespace ortrain {

// Where and how a model runs.
struct ExecutionOptions {
  // "cuda:0", "cpu:1", or a described GPU such as "h100". None: every GPU, else one CPU device on all cores.
  std::vector<std::string> devices;
  std::optional<Precision> precision;  // By default fp32, or tf32 on GPUs that have it.
  bool direct_convolutions = false;
  bool autotune = false;
  int threads = 0;  // 0 for every core.
  PlanOptions plan;
  std::filesystem::path spill_directory;
  bool log_placement = false;  // The observer hears where every variable lives.
};

Precision parse_precision(const std::string& name);

// A device that was asked for and is not there is an Error: nothing stands in for it. The observer hears if the machine
// has a GPU driver but the default came to the CPU.
std::unique_ptr<Backend> open_backend(const ExecutionOptions& options, Observer& observer);

struct Machine {
  DeviceInfo cpu;
  GpuInventory gpus;
  std::vector<std::string> described_gpus;
};

Machine survey_machine();

}  // namespace ortrain
