#include "compiler/split/strategy.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr std::array kStrategyNames{"auto", "data", "spatial", "grid", "layers"};

// The most nearly cubic box of one machine's devices that the grid is made of. Samples need no halos, and so go last.
Counts block_of(const Counts& counts, const std::vector<DeviceInfo>& devices) {
  int64_t left = std::ranges::count(devices, devices[0].machine, &DeviceInfo::machine);
  Counts block = kUncut;
  if (left >= cell_count(counts)) return block;
  for (int64_t factor = 2; left > 1; ++factor) {
    for (; left % factor == 0; left /= factor) {
      int best = kSamples;
      for (int direction = kRows; direction < kDirectionCount; ++direction) {
        const bool divides = counts[direction] % (block[direction] * factor) == 0;
        if (divides && (best == kSamples || block[direction] < block[best])) best = direction;
      }
      if (counts[best] % (block[best] * factor) == 0) block[best] *= factor;
    }
  }
  return block;
}

Candidate on_first_devices(Strategy strategy, const std::vector<DeviceInfo>& devices, const Counts& counts) {
  Candidate candidate{strategy, {.counts = counts, .block = block_of(counts, devices)}};
  for (int device = 0; device < cell_count(counts); ++device) {
    candidate.grid.devices.push_back(device);
    candidate.grid.shares.push_back(devices[device].flops_per_second);
  }
  return candidate;
}

// Every way to lay `left` devices along the directions from `direction` on. Outer directions get the most first:
// samples need no halos, and a band of rows is contiguous.
void lay_out(int64_t left, int direction, const Counts& most, Counts counts, std::vector<Counts>& layouts) {
  if (direction == kDirectionCount) {
    if (left == 1) layouts.push_back(counts);
    return;
  }
  for (counts[direction] = std::min(left, most[direction]); counts[direction] >= 1; --counts[direction]) {
    if (left % counts[direction] == 0) lay_out(left / counts[direction], direction + 1, most, counts, layouts);
  }
}

// Those of all the devices that cut some spatial axis. An axis may have more devices than pixels.
std::vector<Candidate> meshes(const std::vector<DeviceInfo>& devices, const Counts& extents) {
  Counts most = extents;
  for (int direction = kRows; direction < kDirectionCount; ++direction) {
    if (extents[direction] > 1) most[direction] = std::ssize(devices);
  }
  std::vector<Counts> layouts;
  lay_out(std::ssize(devices), kSamples, most, kUncut, layouts);
  std::vector<Candidate> result;
  for (const Counts& counts : layouts) {
    if (counts[kSamples] == std::ssize(devices)) continue;
    result.push_back(on_first_devices(counts[kSamples] > 1 ? Strategy::grid : Strategy::spatial, devices, counts));
  }
  return result;
}

Candidate fixed_mesh(const PlanOptions& options, const Graph& graph, const std::vector<DeviceInfo>& devices) {
  const std::string mesh = to_string(options.mesh);
  if (options.strategy == Strategy::data || options.strategy == Strategy::layers) {
    fail("--mesh {} cuts the images, which --strategy {} does not. Leave one of them out.", mesh,
         name_of(options.strategy));
  }
  if (std::ssize(options.mesh) != spatial_rank(graph)) {
    fail("--mesh {} has {} axes, but the model's images have {}. Give a count of devices for each, or leave it out.",
         mesh, options.mesh.size(), spatial_rank(graph));
  }
  int64_t left = std::ssize(devices);
  for (int64_t count : options.mesh) left = count < 1 ? 0 : left / count;
  if (left == 0) {
    fail("--mesh {} cannot be laid out with {} devices: its counts must be at least 1, and multiply to no more.", mesh,
         devices.size());
  }
  Counts counts{std::min(left, input_extents(graph)[kSamples]), 1, 1, 1};
  std::ranges::copy(options.mesh, counts.begin() + kRows);
  return on_first_devices(counts[kSamples] > 1 ? Strategy::grid : Strategy::spatial, devices, counts);
}

}  // namespace

const char* name_of(Strategy strategy) { return kStrategyNames[static_cast<int>(strategy)]; }

Strategy parse_strategy(const std::string& name) {
  const auto* found = std::ranges::find(kStrategyNames, name);
  if (found == kStrategyNames.end()) fail("'{}' is no strategy. Choose auto, data, spatial, grid or layers.", name);
  return static_cast<Strategy>(found - kStrategyNames.begin());
}

std::string Candidate::describe(int spatial_rank) const {
  const int64_t count = std::ssize(grid.devices);
  const int64_t groups = grid.counts[kSamples];
  if (count == 1) return "on one device";
  if (groups == count) return text("by {} over {} devices", strategy == Strategy::layers ? "layers" : "samples", count);
  const Shape mesh(grid.counts.begin() + kRows, grid.counts.begin() + kRows + spatial_rank);
  if (groups > 1) return text("by samples over {} meshes of {} devices", groups, to_string(mesh));
  return grid.counts[kRows] == count ? text("by rows over {} devices", count)
                                     : text("on a mesh of {} devices", to_string(mesh));
}

int spatial_rank(const Graph& graph) {
  int64_t rank = 0;
  for (const Value& value : graph.values) {
    if (value.row_axis == kNoAxis) continue;
    rank = std::max(rank, std::clamp<int64_t>(std::ssize(value.type.shape) - value.row_axis - 1, 1, 3));
  }
  return static_cast<int>(rank);
}

std::vector<Candidate> candidates_for(const PlanOptions& options, const Graph& graph,
                                      const std::vector<DeviceInfo>& devices) {
  if (!options.mesh.empty()) return {fixed_mesh(options, graph, devices)};
  const int64_t count = std::ssize(devices);
  const Counts extents = input_extents(graph);
  const Candidate data = on_first_devices(Strategy::data, devices, {std::min(count, extents[kSamples]), 1, 1, 1});
  const Candidate layers = on_first_devices(Strategy::layers, devices, {count, 1, 1, 1});
  if (options.strategy == Strategy::data) return {data};
  if (options.strategy == Strategy::layers) return {layers};

  std::vector<Candidate> all = meshes(devices, extents);
  if (options.strategy != Strategy::automatic) {
    // A smaller last batch, or a prime number of devices, leaves only the grid's edge.
    const bool has_grids = std::ranges::count(all, Strategy::grid, &Candidate::strategy) > 0;
    const Strategy wanted = has_grids ? options.strategy : Strategy::spatial;
    std::erase_if(all, [&](const Candidate& candidate) { return candidate.strategy != wanted; });
    if (all.empty()) all.push_back({Strategy::spatial, data.grid});
    return all;
  }
  all.insert(all.begin(), data);
  for (Candidate& candidate : all) {
    candidate.grid.replicate_below_flops = 2 * devices[0].link_latency_seconds * devices[0].flops_per_second;
  }
  if (count > 1) all.push_back(layers);
  if (data.grid.devices.size() > 1) all.push_back(on_first_devices(Strategy::data, devices, kUncut));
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
