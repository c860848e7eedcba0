#include "compiler/split/strategy.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr std::array kStrategyNames{"auto", "data", "spatial", "grid", "layers"};

// The longest extent that an input has in a direction.
int64_t input_extent(const Graph& graph, int Value::* axis) {
  int64_t extent = 1;
  for (const Value& value : graph.values) {
    if (value.*axis != kNoAxis) extent = std::max(extent, value.type.shape[value.*axis]);
  }
  return extent;
}

Candidate on_first_devices(Strategy strategy, const std::vector<DeviceInfo>& devices, int64_t groups, int64_t bands) {
  Candidate candidate{strategy, {.bands = static_cast<int>(bands)}};
  for (int device = 0; device < groups * bands; ++device) {
    candidate.grid.devices.push_back(device);
    candidate.grid.shares.push_back(devices[device].flops_per_second);
  }
  return candidate;
}

// Grids of all the devices that cut both ways, those with the most groups first, since samples need no halos.
std::vector<Candidate> grids(const std::vector<DeviceInfo>& devices, int64_t samples) {
  std::vector<Candidate> result;
  const int64_t count = std::ssize(devices);
  for (int64_t groups = std::min(samples, count / 2); groups > 1 && result.size() < 2; --groups) {
    if (count % groups == 0) result.push_back(on_first_devices(Strategy::grid, devices, groups, count / groups));
  }
  return result;
}

}  // namespace

const char* name_of(Strategy strategy) { return kStrategyNames[static_cast<int>(strategy)]; }

Strategy parse_strategy(const std::string& name) {
  const auto* found = std::ranges::find(kStrategyNames, name);
  if (found == kStrategyNames.end()) fail("'{}' is no strategy. Choose auto, data, spatial, grid or layers.", name);
  return static_cast<Strategy>(found - kStrategyNames.begin());
}

std::string Candidate::describe() const {
  const int64_t count = std::ssize(grid.devices);
  if (count == 1) return "on one device";
  if (strategy == Strategy::grid)
    return text("by samples and rows over {} x {} devices", count / grid.bands, grid.bands);
  const char* direction = strategy == Strategy::data ? "samples" : "rows";
  return text("by {} over {} devices", strategy == Strategy::layers ? "layers" : direction, count);
}

std::vector<Candidate> candidates_for(Strategy strategy, const Graph& graph, const std::vector<DeviceInfo>& devices) {
  const int64_t count = std::ssize(devices);
  const int64_t samples = input_extent(graph, &Value::batch_axis);
  const bool has_rows = input_extent(graph, &Value::row_axis) > 1;
  const Candidate data = on_first_devices(Strategy::data, devices, std::min(count, samples), 1);
  const Candidate spatial = on_first_devices(Strategy::spatial, devices, 1, count);
  const Candidate layers = on_first_devices(Strategy::layers, devices, count, 1);
  std::vector<Candidate> all = has_rows ? grids(devices, samples) : std::vector<Candidate>{};
  switch (strategy) {
    case Strategy::data:
      return {data};
    case Strategy::spatial:
      return {spatial};
    case Strategy::layers:
      return {layers};
    case Strategy::grid:
      // A smaller last batch, or a prime number of devices, leaves only the grid's edge.
      return {all.empty() ? spatial : all[0]};
    case Strategy::automatic:
      break;
  }
  if (count == 1) return {data};
  all.insert(all.begin(), data);
  if (has_rows) all.push_back(spatial);
  for (Candidate& candidate : all) {
    candidate.grid.replicate_below_flops = 2 * devices[0].link_latency_seconds * devices[0].flops_per_second;
  }
  all.push_back(layers);
  if (data.grid.devices.size() > 1) all.push_back(on_first_devices(Strategy::data, devices, 1, 1));
  return all;
}

std::vector<double> limited_shares(const std::vector<double>& shares, const std::vector<double>& limits) {
  if (std::accumulate(limits.begin(), limits.end(), 0.0) <= 1) return limits;
  // Bisects for the factor on the shares at which they, capped by their limits, make the whole.
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  std::vector<double> result(shares.size());
  double low = 0;
  double high = total / std::ranges::min(shares);
  for (int round = 0; round < 40; ++round) {
    const double factor = (low + high) / 2;
    for (size_t i = 0; i < shares.size(); ++i) result[i] = std::min(limits[i], factor * shares[i] / total);
    (std::accumulate(result.begin(), result.end(), 0.0) < 1 ? low : high) = factor;
  }
  return result;
}

}  // namespace ortrain
