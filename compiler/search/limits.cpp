#include "compiler/search/limits.h"

#include <algorithm>
#include <map>

#include "runtime/error.h"
#include "runtime/host.h"

namespace ortrain {

bool Budgets::admit(const Program& program) const {
  for (int device = 0; device < std::ssize(devices); ++device) {
    if (program.arena(device, Tier::device) > devices[device]) return false;
  }
  return fullest_machine(program.devices, [&](int device) { return program.arena(device, Tier::disk); }) <= disk_bytes;
}

double Budgets::fullness(const Program& program) const {
  std::vector<double> bytes;
  for (int device = 0; device < std::ssize(devices); ++device)
    bytes.push_back(static_cast<double>(program.arena(device, Tier::device)));
  return fullness(bytes);
}

double Budgets::fullness(const std::vector<double>& bytes) const {
  double most = 0;
  for (size_t device = 0; device < devices.size(); ++device)
    most = std::max(most, bytes[device] / std::max(static_cast<double>(devices[device]), 1.0));
  return most;
}

Budgets budgets_for(const Backend& backend, const PlanOptions& options) {
  const std::vector<DeviceInfo>& devices = backend.devices();
  // Under a launcher the figures are for each process's own devices.
  const size_t own = std::ranges::count(devices, 0, &DeviceInfo::rank);
  const size_t given = options.memory.size();
  if (given > 1 && given != devices.size() && given != own) {
    fail("--memory has {} sizes for {} devices. Give one for all, or one for each.", given, devices.size());
  }
  Budgets budgets{.host_bytes = options.host_memory ? *options.host_memory : inspect_host().memory_bytes / 2,
                  .disk_bytes = options.disk.value_or(INT64_MAX)};
  for (size_t device = 0; device < devices.size(); ++device) {
    budgets.devices.push_back(given == 0 ? devices[device].memory_bytes / 10 * 9 : options.memory[device % given]);
  }
  return budgets;
}

int64_t fullest_machine(const std::vector<DeviceInfo>& devices, const std::function<int64_t(int)>& bytes_of) {
  std::map<int, int64_t> by_machine;
  int64_t most = 0;
  for (int device = 0; device < std::ssize(devices); ++device)
    most = std::max(most, by_machine[devices[device].machine] += bytes_of(device));
  return most;
}

}  // namespace ortrain
