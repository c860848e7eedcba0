#include "compiler/split/partition.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace ortrain {
namespace {

// Where the cuts lie, from 0 to 1.
std::vector<double> cuts_for(const std::vector<double>& shares) {
  std::vector<double> cuts{0};
  std::partial_sum(shares.begin(), shares.end(), std::back_inserter(cuts));
  const double total = cuts.back();
  for (double& cut : cuts) cut /= total;
  return cuts;
}

// Moves the cuts onto the pixels of the coarsest level that keeps the balance. All finer levels are then cut at the
// same places, so pooling and upsampling need no halo.
std::vector<double> aligned(const std::vector<double>& cuts, const std::set<int64_t>& extents) {
  constexpr double kImbalance = 0.04;
  for (int64_t extent : extents) {
    std::vector<double> moved = cuts;
    bool balanced = true;
    for (size_t i = 1; i < cuts.size(); ++i) {
      moved[i] = std::round(cuts[i] * static_cast<double>(extent)) / static_cast<double>(extent);
      balanced &= moved[i] - moved[i - 1] <= (cuts[i] - cuts[i - 1]) * (1 + kImbalance);
    }
    if (balanced) return moved;
  }
  return cuts;
}

std::optional<int> lookup(const std::map<std::string, int>& owners, const std::string& name) {
  const auto found = owners.find(name);
  return found == owners.end() ? std::nullopt : std::optional(found->second);
}

// The optimiser's nodes run where their variables are, or else where a gradient that they digest is.
std::optional<int> owner_of_update(const Graph& graph, const Node& node, const Owners& owners,
                                   const std::vector<std::optional<int>>& made_on) {
  std::optional<int> owner;
  bool reads_mirrored_variable = false;
  for (ValueId input : node.inputs) {
    const Value& value = graph.values[input];
    const bool is_tensor = element_count(value.type.shape) > 1;
    if (value.kind == ValueKind::variable) {
      if (const auto device = lookup(owners.groups, value.group)) return device;
      reads_mirrored_variable |= is_tensor;
    } else if (is_tensor && !owner) {
      owner = made_on[input];
    }
  }
  return reads_mirrored_variable ? std::nullopt : owner;
}

}  // namespace

Cell Grid::cell_of(int64_t position) const {
  Counts blocks{};
  std::ranges::transform(counts, block, blocks.begin(), std::divides());
  const Cell corner = cell_at(blocks, position / cell_count(block));
  Cell cell = cell_at(block, position % cell_count(block));
  for (int direction = 0; direction < kDirectionCount; ++direction)
    cell[direction] += corner[direction] * block[direction];
  return cell;
}

Counts input_extents(const Graph& graph) {
  Counts extents = kUncut;
  for (const Value& value : graph.values) {
    const Axes axes = declared_axes(value);
    for (int direction = 0; direction < kDirectionCount; ++direction) {
      if (axes[direction] != kNoAxis)
        extents[direction] = std::max(extents[direction], value.type.shape[axes[direction]]);
    }
  }
  return extents;
}

Mesh mesh_of(const Grid& grid, const Graph& graph, const GraphAxes& axes) {
  const Counts extents = input_extents(graph);
  Mesh mesh;
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    std::vector<double> shares(grid.counts[direction]);
    for (int i = 0; i < std::ssize(grid.devices); ++i) shares[grid.cell_of(i)[direction]] += grid.shares[i];
    std::set<int64_t> levels;
    for (const NodeSpace& space : axes.nodes) {
      if (direction != kSamples && space.axes[direction] != kNoAxis)
        levels.insert(space.domain.extents[space.axes[direction]]);
    }
    // A network that enlarges its input may have more to share out than the input shows.
    const int64_t extent = extents[direction] * ceil_div(grid.counts[direction], extents[direction]);
    mesh.edges[direction].clear();
    for (double at : aligned(cuts_for(shares), levels))
      mesh.edges[direction].push_back(std::llround(at * static_cast<double>(extent)));
  }
  return mesh;
}

Region part_in(const Grid& grid, const Mesh& mesh, const Cell& cell, const NodeSpace& space) {
  Region part = cut(mesh, cell, space);
  for (int direction = kRows; direction < kDirectionCount; ++direction) {
    const int axis = space.axes[direction];
    if (axis != kNoAxis && space.domain.extents[axis] < grid.counts[direction] &&
        space.op->flops(space.signature) < grid.replicate_below_flops) {
      part[axis] = {0, space.domain.extents[axis]};
    }
  }
  return part;
}

std::vector<std::optional<int>> owners_of_nodes(const Graph& graph, const Owners& owners) {
  std::vector<std::optional<int>> result;
  std::vector<std::optional<int>> made_on(graph.values.size());
  for (const Node& node : graph.nodes) {
    result.push_back(node.phase == Phase::update ? owner_of_update(graph, node, owners, made_on)
                                                 : lookup(owners.layers, node.layer));
    for (ValueId output : node.outputs) made_on[output] = result.back();
  }
  return result;
}

Placement partition(const Graph& graph, const GraphAxes& axes, const Grid& grid, const Owners& owners) {
  const Mesh mesh = mesh_of(grid, graph, axes);
  const std::vector<std::optional<int>> owner_of = owners_of_nodes(graph, owners);
  Placement placement{.homes = std::vector<std::vector<int>>(graph.values.size())};
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const NodeSpace& space = axes.nodes[index];
    std::vector<Share>& shares = placement.shares.emplace_back();
    if (owner_of[index]) shares.push_back({*owner_of[index], whole(space.domain.extents)});
    for (int i = 0; !owner_of[index] && i < std::ssize(grid.devices); ++i)
      shares.push_back({grid.devices[i], part_in(grid, mesh, grid.cell_of(i), space)});
  }
  for (size_t id = 0; id < graph.values.size(); ++id) {
    if (graph.values[id].kind != ValueKind::variable) continue;
    const std::optional<int> owner = lookup(owners.groups, graph.values[id].group);
    placement.homes[id] = owner ? std::vector{*owner} : grid.devices;
  }
  return placement;
}

std::vector<std::string> gathering_layers(const Graph& graph, const GraphAxes& axes, const Grid& grid) {
  std::vector<std::string> layers;
  for (int index = 0; index < std::ssize(graph.nodes) && graph.nodes[index].phase == Phase::forward; ++index) {
    const Node& node = graph.nodes[index];
    bool gathers = false;
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
      for (int direction = 0; direction < kDirectionCount; ++direction)
        gathers |= grid.counts[direction] > 1 && axes.gathers(graph, index, input, direction);
    }
    if (gathers && (layers.empty() || layers.back() != node.layer)) layers.push_back(node.layer);
  }
  return layers;
}

}  // namespace ortrain
