#include "compiler/split/tiles.h"

#include <algorithm>
#include <numeric>

#include "compiler/graph/precision.h"
#include "compiler/program/assign_memory.h"
#include "compiler/program/schedule.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr int64_t kLeastSide = 16;

// Round sides, so that tiles begin where pooling windows and the files' own tiles do.
std::vector<int64_t> sides_up_to(int64_t longest) {
  std::vector<int64_t> sides{kLeastSide};
  while (sides.back() < longest) {
    const int64_t side = sides.back();
    sides.push_back(round_up(side + side / 8, side >= 1024 ? 256 : (side >= 128 ? 64 : 16)));
  }
  return sides;
}

bool reduces_any(const NodeSpace& space) {
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    if (space.reduces(direction)) return true;
  }
  return false;
}

}  // namespace

std::string Tiling::result_name(ValueId value) { return text("reduction {} over all tiles", value); }

Tiling::Tiling(Graph graph, Budgets budgets)
    : graph_(std::move(graph)), axes_(trace_axes(graph_)), budgets_(std::move(budgets)), extents_(kDirectionCount, 1) {
  for (size_t value = 0; value < graph_.values.size(); ++value) {
    for (int direction = 0; direction < kDirectionCount && graph_.values[value].kind == ValueKind::input; ++direction) {
      const int axis = axes_.values[value][direction];
      if (axis != kNoAxis) extents_[direction] = std::max(extents_[direction], graph_.values[value].type.shape[axis]);
    }
  }
  divide_into_passes();
}

// A reduction runs in the first pass after all those that it depends on.
void Tiling::divide_into_passes() {
  std::vector<size_t> known_from(graph_.values.size());
  for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
    size_t pass = 0;
    for (ValueId input : graph_.nodes[index].inputs) pass = std::max(pass, known_from[input]);
    if (reduces_any(axes_.nodes[index])) {
      passes_.resize(std::max(passes_.size(), pass + 1), {.reduces = true});
      passes_[pass++].sinks.push_back(index);
    }
    for (ValueId output : graph_.nodes[index].outputs) known_from[output] = pass;
  }
  Graph graph = graph_;
  for (Pass& pass : passes_) {
    pass.graph = graph;
    pass.graph.outputs.clear();
    for (int sink : pass.sinks) {
      for (ValueId value : graph.nodes[sink].outputs) {
        pass.graph.outputs.push_back({result_name(value), value});
        graph.values[value].kind = ValueKind::input;
        graph.values[value].name = result_name(value);
      }
    }
  }
  const Uses uses(graph_);
  Pass& last = passes_.emplace_back(Pass{graph});
  for (const Output& output : graph.outputs) {
    if (graph.values[output.value].kind == ValueKind::computed) last.sinks.push_back(uses.producer[output.value]);
  }
}

Shape Tiling::tile_shape(int64_t side) const {
  Shape shape;
  for (int64_t extent : extents_) shape.push_back(shape.empty() ? 1 : std::min(side, extent));
  return shape;
}

std::vector<Tiling::Tile> Tiling::tiles(int64_t side) const {
  const Shape shape = tile_shape(side);
  std::vector<Tile> result{{}};
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    std::vector<Tile> longer;
    for (const Tile& tile : result) {
      for (int64_t begin = 0; begin < extents_[direction]; begin += shape[direction]) {
        longer.push_back(tile);
        longer.back().push_back({begin, std::min(begin + shape[direction], extents_[direction])});
      }
    }
    result = std::move(longer);
  }
  return result;
}

// A node with no axis in some direction belongs to the first tiles in that direction.
Part Tiling::owned_part(int node, const Tile& tile) const {
  const NodeSpace& space = axes_.nodes[node];
  Region part = whole(space.domain.extents);
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    const int axis = space.axes[direction];
    if (axis == kNoAxis && tile[direction].begin > 0) return std::nullopt;
    if (axis == kNoAxis) continue;
    const int64_t extent = part[axis].end;
    part[axis] = {tile[direction].begin * extent / extents_[direction],
                  tile[direction].end * extent / extents_[direction]};
  }
  return is_empty(part) ? std::nullopt : Part(part);
}

Tiling::Round Tiling::compile(const Pass& pass, const std::vector<Tile>& tiles, Backend& backend) const {
  const Graph& graph = pass.graph;
  std::vector<int> devices(backend.devices().size());
  std::iota(devices.begin(), devices.end(), 0);
  // Reductions of earlier passes have become inputs, so their nodes are left out.
  std::vector<int> nodes;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    if (graph.values[graph.nodes[index].outputs[0]].kind == ValueKind::computed) nodes.push_back(index);
  }
  Round round;
  Placement placement{std::vector<std::vector<Share>>(graph.nodes.size()), {graph.values.size(), devices}};
  for (int device = 0; device < std::ssize(tiles); ++device) {
    std::vector<Part> parts;
    for (int node : nodes)
      parts.push_back(std::ranges::count(pass.sinks, node) > 0 ? owned_part(node, tiles[device]) : Part());
    for (const Output& output : graph.outputs) {
      for (size_t i = 0; i < nodes.size(); ++i) {
        const std::vector<ValueId>& results = graph.nodes[nodes[i]].outputs;
        const auto position = static_cast<int>(std::ranges::find(results, output.value) - results.begin());
        if (parts[i] && position < std::ssize(results))
          round.owned[output.name].push_back(axes_.nodes[nodes[i]].writes(position, *parts[i]));
      }
      const bool is_first_tile = origin_of(tiles[device]) == Shape(kDirectionCount, 0);
      if (is_first_tile && graph.values[output.value].kind != ValueKind::computed)
        round.owned[output.name] = {whole(graph.shape(output.value))};
    }
    widen_to_needs(graph, axes_, nodes, parts);
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (parts[i]) placement.shares[nodes[i]].push_back({device, *parts[i]});
    }
  }
  const LoweringOptions options{false, frugal_workspace(static_cast<double>(std::ranges::min(budgets_.devices)))};
  Attempt attempt{lower(graph, axes_, placement, one_node_a_stage(graph), backend, options)};
  share_buffers(attempt.program);
  assign_memory(attempt.program);
  schedule(attempt.program);
  round.plan = seal(std::move(attempt), budgets_);
  return round;
}

// Tiles from the middle of the image have margins all round, and so take the most.
Plan Tiling::probe(int64_t side, Backend& backend) const {
  const Shape shape = tile_shape(side);
  Tile middle;
  int64_t count = 1;
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    const int64_t across = ceil_div(extents_[direction], shape[direction]);
    const int64_t begin = direction == kSamples ? 0 : (across - 1) / 2 * shape[direction];
    middle.push_back({begin, begin + shape[direction]});
    count *= across;
  }
  const int64_t devices = std::ssize(backend.devices());
  const auto rounds = static_cast<double>(ceil_div(count, devices));
  std::optional<Plan> fullest;
  double seconds = 0;
  double flops = 0;
  for (const Pass& pass : passes_) {
    Plan plan = compile(pass, std::vector(std::min(count, devices), middle), backend).plan;
    seconds += rounds * plan.predicted_seconds;
    flops += rounds * plan.devices[0].flops;
    if (!fullest || budgets_.fullness(*plan.program) > budgets_.fullness(*fullest->program)) fullest = std::move(plan);
  }
  fullest->predicted_seconds = seconds;
  for (DevicePlan& device : fullest->devices) device.flops = device.flops > 0 ? flops : 0;
  Shape spatial(shape.begin() + 1, shape.end());
  while (spatial.size() > 1 && spatial.back() == 1) spatial.pop_back();
  fullest->notes = {
      text("To fit, the work runs in {} tiles of {} with exact margins{}.", count, to_string(spatial),
           passes_.size() > 1 ? text(", in {} passes for the sums over whole images", passes_.size()) : "")};
  return *fullest;
}

std::optional<Plan> Tiling::plan(const Graph& fused, Backend& backend, const Budgets& budgets) {
  const auto is_computed = [&](const Output& output) { return fused.values[output.value].kind == ValueKind::computed; };
  const auto is_forward = [](const Node& node) { return node.phase == Phase::forward; };
  if (!fused.assignments.empty() || !std::ranges::all_of(fused.outputs, is_computed) ||
      !std::ranges::all_of(fused.nodes, is_forward)) {
    return std::nullopt;
  }
  Tiling tiling(narrow_activations(fused, backend.options().precision), budgets);
  if (tiling.extents_[kRows] == 1) return std::nullopt;

  const std::vector<int64_t> sides = sides_up_to(*std::max_element(tiling.extents_.begin() + 1, tiling.extents_.end()));
  const auto too_large =
      std::ranges::partition_point(sides, [&](int64_t side) { return tiling.probe(side, backend).fits; });
  tiling.side_ = too_large == sides.begin() ? sides[0] : too_large[-1];
  Plan plan = tiling.probe(tiling.side_, backend);
  plan.strategy = Strategy::spatial;
  // The fullest round may be a pass for statistics, but callers must see the graph's own outputs.
  Program shown = *plan.program;
  shown.outputs.clear();
  for (const Output& output : fused.outputs) shown.outputs.push_back({output.name, fused.values[output.value].type});
  plan.program = std::make_shared<const Program>(std::move(shown));
  plan.tiling = std::make_shared<const Tiling>(std::move(tiling));
  return plan;
}

}  // namespace ortrain
