// The memory that a program may take.
#pragma once

#include "compiler/program/program.h"
#include "compiler/split/plan_options.h"

namespace ortrain {

struct Budgets {
  std::vector<int64_t> devices;
  // For the values that wait outside their devices, on each machine.
  int64_t host_bytes = 0;
  int64_t disk_bytes = 0;

  bool admit(const Program& program) const;
  // The largest share of its budget that a device would take.
  double fullness(const Program& program) const;
  double fullness(const std::vector<double>& bytes) const;
};

Budgets budgets_for(const Backend& backend, const PlanOptions& options);

// The most that the devices of any one machine have together.
int64_t fullest_machine(const std::vector<DeviceInfo>& devices, const std::function<int64_t(int device)>& bytes_of);

}  // namespace ortrain
