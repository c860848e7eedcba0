#include "jobs/demands.h"

#include <algorithm>
#include <numeric>

#include "compiler/program/program.h"
#include "runtime/host.h"
#include "runtime/process_memory.h"
#include "runtime/units.h"

namespace ortrain {

void Demands::add(const Plan& plan) {
  if (!most_.program) most_ = plan;
  if (most_.fits) most_.obstacle = plan.obstacle;
  most_.fits &= plan.fits;
  for (size_t i = 0; i < plan.devices.size(); ++i) {
    for (const auto bytes : {&DevicePlan::planned_bytes, &DevicePlan::host_bytes, &DevicePlan::disk_bytes})
      most_.devices[i].*bytes = std::max(most_.devices[i].*bytes, plan.devices[i].*bytes);
  }
  int64_t variable_bytes = 0;
  for (const VariableSlot& slot : plan.program->variables) variable_bytes += slot.type.bytes();
  programs_.emplace_back(plan.devices, variable_bytes);
}

void Demands::require_fit() const { ortrain::require_fit(most_); }

int64_t Demands::peak_bytes(Engine& engine, int64_t still_to_come) const {
  constexpr int64_t kCodeAndStacks = 5 * kMiB;
  // For the pieces that pass through a raster's views. More threads than these are seldom at work together.
  constexpr int64_t kReadersScratch = 6 * kMiB;
  constexpr int kMostReaders = 16;
  const int threads = engine.backend().options().threads;
  const int readers = std::min(threads > 0 ? threads : inspect_host().cores, kMostReaders);
  still_to_come += kCodeAndStacks + readers * kReadersScratch + most_host_bytes_;
  const int64_t all_variables = std::ranges::max(programs_, {}, [](const auto& one) { return one.second; }).second;
  int64_t fullest = 0;
  for (const auto& [devices, variable_bytes] : programs_) {
    // Variables that a program does not use wait on the host, and pinned memory only grows.
    int64_t bytes = all_variables - variable_bytes;
    for (size_t i = 0; i < devices.size(); ++i) {
      const DeviceInfo& device = engine.backend().devices()[i];
      if (device.rank != engine.backend().rank()) continue;
      bytes += most_.devices[i].host_bytes + (device.shares_host_memory ? devices[i].planned_bytes : 0);
    }
    fullest = std::max(fullest, bytes);
  }
  // The weights, which the process holds now, move to the devices.
  const std::vector<std::string> weights = engine.model().variable_names();
  for (const VariableSlot& slot : most_.program->variables) {
    if (std::ranges::count(weights, slot.name) > 0) fullest -= slot.type.bytes();
  }
  return std::max(resident_bytes() + fullest + still_to_come, peak_resident_bytes());
}

std::vector<size_t> worth_planning(const std::vector<Shape>& shapes, bool all) {
  constexpr size_t kFew = 32;
  std::vector<size_t> order(shapes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return element_count(shapes[index]); });
  if (all || shapes.size() <= kFew) return order;
  std::vector<size_t> chosen;
  for (const size_t index : order) {
    const auto holds_it = [&](size_t other) { return contains(whole(shapes[other]), whole(shapes[index])); };
    if (std::ranges::none_of(chosen, holds_it)) chosen.push_back(index);
  }
  return chosen;
}

}  // namespace ortrain
