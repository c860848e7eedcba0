#include "compiler/split/twins.h"

#include <algorithm>

#include "compiler/program/program.h"

namespace ortrain {
namespace {

// Ranges of devices. Idle devices belong to the last.
std::vector<Range> teams_of(const Grid& grid, const std::vector<DeviceInfo>& devices) {
  const int64_t count = std::ssize(grid.devices);
  const int64_t group_size = count / grid.counts[kSamples];
  std::vector<Range> teams{{0, std::ssize(devices)}};
  int64_t groups_begun = 0;
  for (int device = 0; device < count && grid.devices[device] == device; ++device) {
    const bool opens_process = device > 0 && !share_a_process(devices[device], devices[device - 1]);
    if (opens_process && device == groups_begun * group_size) {
      teams.back().end = device;
      teams.push_back({device, std::ssize(devices)});
    }
    groups_begun = std::max(groups_begun, grid.cell_of(device)[kSamples] + 1);
  }
  return teams;
}

// Whether every device ends with all of the output: it computes all, or all devices reduce it together.
bool is_whole_everywhere(const NodeSpace& space, int output, const std::vector<Share>& shares) {
  const Region all = whole(space.domain.extents);
  if (std::ranges::count(shares, all, &Share::part) == std::ssize(shares)) return true;
  const Region& part = std::ranges::find_if_not(shares, is_empty, &Share::part)->part;
  return space.reduces(output, kSamples) && space.writes(output, part) == space.writes(output, all) &&
         std::ranges::count(shares, part, &Share::part) == 1;
}

// Whether the node's devices each read just the samples of a value that they hold.
bool reads_own_samples(const Graph& graph, const GraphAxes& axes, int node, int input, const Edges& edges) {
  const NodeSpace& space = axes.nodes[node];
  const ValueId value = graph.nodes[node].inputs[input];
  const int axis = axes.values[value][kSamples];
  if (axes.gathers(graph, node, input, kSamples)) return false;
  Region part = whole(space.domain.extents);
  for (int64_t group = 0; group + 1 < std::ssize(edges); ++group) {
    part[space.axes[kSamples]] = cut(edges, group, space.domain.extents[space.axes[kSamples]]);
    if (space.reads(input, part)[axis] != cut(edges, group, graph.shape(value)[axis])) return false;
  }
  return true;
}

// Whether nothing but all-reduces over all devices passes between groups of samples.
bool samples_stay_apart(const Graph& graph, const GraphAxes& axes, const Grid& grid, const Placement& placement,
                        bool has_ranks) {
  const Edges edges = mesh_of(grid, graph, axes).edges[kSamples];
  if (std::ranges::adjacent_find(edges) != edges.end()) return false;
  std::vector<bool> is_shared_out(graph.values.size());
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    const NodeSpace& space = axes.nodes[index];
    const int samples = space.axes[kSamples];
    if (placement.shares[index].size() != grid.devices.size()) return false;
    if (element_count(space.domain.extents) == 0) continue;
    if (samples != kNoAxis && space.domain.extents[samples] % edges.back() != 0) return false;
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
      const ValueId value = node.inputs[input];
      const bool is_fed = graph.values[value].kind == ValueKind::input && axes.values[value][kSamples] != kNoAxis;
      if ((is_fed || is_shared_out[value]) && !reads_own_samples(graph, axes, index, input, edges)) return false;
    }
    for (int output = 0; output < std::ssize(node.outputs); ++output) {
      if (is_whole_everywhere(space, output, placement.shares[index])) continue;
      const int axis = axes.values[node.outputs[output]][kSamples];
      if (samples == kNoAxis || axis == kNoAxis || space.domain.outputs[output][axis] != samples) return false;
      is_shared_out[node.outputs[output]] = true;
    }
  }
  const auto is_mirrored = [&](const std::vector<int>& homes) { return homes.empty() || homes == grid.devices; };
  // A process hands over whole outputs, so it would gather these from the others.
  const auto is_gathered = [&](const Output& output) { return has_ranks && is_shared_out[output.value]; };
  return std::ranges::all_of(placement.homes, is_mirrored) && std::ranges::none_of(graph.outputs, is_gathered) &&
         std::ranges::none_of(graph.assignments, [&](const Assignment& each) { return is_shared_out[each.value]; });
}

}  // namespace

Twins find_twins(const Graph& graph, const GraphAxes& axes, const Grid& grid, const Placement& placement,
                 const std::vector<int64_t>& room, const Backend& backend) {
  const std::vector<DeviceInfo>& devices = backend.devices();
  const std::vector<Range> teams = teams_of(grid, devices);
  const bool has_ranks = devices.back().rank > 0;
  if (teams.size() < 3 || !backend.can_all_reduce(grid.devices) ||
      !samples_stay_apart(graph, axes, grid, placement, has_ranks)) {
    return {};
  }
  const Mesh mesh = mesh_of(grid, graph, axes);
  // All that lowering sees of a device, counted from the first of its team.
  const auto traits = [&](Range team, int64_t position) {
    const DeviceInfo& device = devices[team.begin + position];
    const DeviceInfo& first = devices[team.begin];
    Cell cell = grid.cell_of(team.begin + position);
    const int64_t samples = cut(mesh.edges[kSamples], cell[kSamples], mesh.edges[kSamples].back()).size();
    cell[kSamples] -= grid.cell_of(team.begin)[kSamples];
    return std::tuple(cell, samples, device.model, device.flops_per_second, device.memory_bytes_per_second,
                      device.link_bytes_per_second, device.link_latency_seconds, device.rank - first.rank,
                      device.machine - first.machine, room.empty() ? 0 : room[team.begin + position]);
  };
  const auto are_alike = [&](Range a, Range b) {
    bool alike = a.size() == b.size() && b.end <= std::ssize(grid.devices);
    for (int64_t position = 0; alike && position < a.size(); ++position)
      alike = traits(a, position) == traits(b, position);
    return alike;
  };
  const auto is_own = [&](Range team) {
    return has_ranks && devices[team.begin].rank <= backend.rank() && backend.rank() <= devices[team.end - 1].rank;
  };
  Twins twins;
  // The first team also hands over what only one process does, and so is in no class.
  for (auto first = teams.begin() + 1; first != teams.end();) {
    const auto end = std::find_if_not(first + 1, teams.end(), [&](Range team) { return are_alike(*first, team); });
    const auto own = std::find_if(first, end, is_own);
    const Range lowered = own != end ? *own : *first;
    for (; first != end; ++first) {
      for (int64_t position = 0; *first != lowered && position < lowered.size(); ++position)
        twins.emplace(first->begin + position, lowered.begin + position);
    }
  }
  return twins;
}

Placement without_twins(const Placement& placement, const Twins& twins) {
  const auto is_lowered = [&](int device) { return !twins.contains(device); };
  Placement result;
  for (const std::vector<Share>& shares : placement.shares)
    std::ranges::copy_if(shares, std::back_inserter(result.shares.emplace_back()), is_lowered, &Share::device);
  for (const std::vector<int>& homes : placement.homes)
    std::ranges::copy_if(homes, std::back_inserter(result.homes.emplace_back()), is_lowered);
  return result;
}

}  // namespace ortrain
