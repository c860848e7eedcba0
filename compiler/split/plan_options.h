// What the user may ask of the planner.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ortrain {

enum class Strategy { automatic, data, spatial, grid, layers };

const char* name_of(Strategy strategy);  // "auto", "data", ...
Strategy parse_strategy(const std::string& name);

// Layers and variables whose names fit the glob live on the named device.
struct Pin {
  std::string glob;
  std::string device;
};

struct PlanOptions {
  Strategy strategy = Strategy::automatic;
  // The most that each device's arena may take: one figure for all, one each, or none for 90% of the device.
  std::vector<int64_t> memory;
  // The most pinned memory of each machine that tensors may wait in; beyond it they go to disk. By default half.
  std::optional<int64_t> host_memory;
  // The most that each machine may spill to disk; by default there is no limit. Jobs put the free space here.
  std::optional<int64_t> disk;
  // How many devices lie along each spatial axis. Those left over share the samples. If empty, the planner chooses.
  std::vector<int64_t> mesh;
  std::vector<Pin> pins;
  // Each list of globs names layers and variables that must share a device.
  std::vector<std::vector<std::string>> colocations;
};

}  // namespace ortrain
