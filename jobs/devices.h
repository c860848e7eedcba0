// From the names of devices to a back end.
#pragma once

#include "recipe/execution.h"
#include "runtime/plugin.h"
#include "training/report/observer.h"

namespace ortrain {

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
