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

// Moves the cuts onto the rows of the coarsest level that keeps the balance. All finer levels are then cut at the same
// places, so pooling and upsampling need no neighbour's rows.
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

class Cutter {
 public:
  Cutter(const GraphAxes& axes, const Grid& grid) : grid_(grid) {
    std::vector<double> groups(grid.devices.size() / grid.bands);
    std::vector<double> bands(grid.bands);
    for (size_t i = 0; i < grid.devices.size(); ++i) {
      groups[i / grid.bands] += grid.shares[i];
      bands[i % grid.bands] += grid.shares[i];
    }
    std::set<int64_t> row_extents;
    for (const NodeSpace& space : axes.nodes) {
      if (space.axes[kRows] != kNoAxis) row_extents.insert(space.domain.extents[space.axes[kRows]]);
    }
    sample_cuts_ = cuts_for(groups);
    row_cuts_ = aligned(cuts_for(bands), row_extents);
  }

  std::vector<Share> shares(const NodeSpace& space) const {
    int rows = space.axes[kRows];
    if (rows != kNoAxis && space.domain.extents[rows] < grid_.bands &&
        space.op->flops(space.signature) < grid_.replicate_below_flops) {
      rows = kNoAxis;
    }
    std::vector<Share> result;
    for (int i = 0; i < std::ssize(grid_.devices); ++i) {
      Region part = whole(space.domain.extents);
      cut(part, space.axes[kSamples], sample_cuts_, i / grid_.bands);
      cut(part, rows, row_cuts_, i % grid_.bands);
      result.push_back({grid_.devices[i], std::move(part)});
    }
    return result;
  }

 private:
  static void cut(Region& part, int axis, const std::vector<double>& cuts, int index) {
    if (axis == kNoAxis) return;
    const auto extent = static_cast<double>(part[axis].end);
    part[axis] = {std::llround(cuts[index] * extent), std::llround(cuts[index + 1] * extent)};
  }

  const Grid& grid_;
  std::vector<double> sample_cuts_;
  std::vector<double> row_cuts_;
};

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

Placement partition(const Graph& graph, const GraphAxes& axes, const Grid& grid, const Owners& owners) {
  const Cutter cutter(axes, grid);
  Placement placement{.homes = std::vector<std::vector<int>>(graph.values.size())};
  std::vector<std::optional<int>> made_on(graph.values.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const std::optional<int> owner =
        node.phase == Phase::update ? owner_of_update(graph, node, owners, made_on) : lookup(owners.layers, node.layer);
    const NodeSpace& space = axes.nodes[index];
    placement.shares.push_back(owner ? std::vector<Share>{{*owner, whole(space.domain.extents)}}
                                     : cutter.shares(space));
    for (ValueId output : node.outputs) made_on[output] = owner;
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
      gathers |= grid.bands > 1 && axes.gathers(graph, index, input, kRows);
      gathers |= grid.bands < std::ssize(grid.devices) && axes.gathers(graph, index, input, kSamples);
    }
    if (gathers && (layers.empty() || layers.back() != node.layer)) layers.push_back(node.layer);
  }
  return layers;
}

}  // namespace ortrain
