#include "compiler/split/axes.h"

#include <algorithm>

namespace ortrain {
namespace {

constexpr Axes kNoAxes{kNoAxis, kNoAxis, kNoAxis, kNoAxis};

// Gives the direction an axis, unless it has one or the axis runs in another.
bool assign(Axes& axes, int direction, int axis, const Shape& extents) {
  if (axes[direction] != kNoAxis || axis == kNoAxis || extents[axis] <= 1 || std::ranges::count(axes, axis) > 0) {
    return false;
  }
  axes[direction] = axis;
  return true;
}

int axis_following(const AxisLinks& links, int domain_axis) {
  const auto found = std::ranges::find(links, domain_axis);
  return domain_axis == kNoAxis || found == links.end() ? kNoAxis : static_cast<int>(found - links.begin());
}

// The node learns its axes from its operands, and passes them on to those that are computed.
bool exchange_axes(const Graph& graph, const Node& node, NodeSpace& space, std::vector<Axes>& values) {
  bool changed = false;
  const auto for_each_operand = [&](const auto& visit) {
    for (int direction = 0; direction < kDirectionCount; ++direction) {
      for (size_t i = 0; i < node.inputs.size(); ++i) visit(node.inputs[i], space.domain.inputs[i], direction);
      for (size_t i = 0; i < node.outputs.size(); ++i) visit(node.outputs[i], space.domain.outputs[i], direction);
    }
  };
  for_each_operand([&](ValueId value, const AxisLinks& links, int direction) {
    const int axis = values[value][direction];
    if (axis != kNoAxis) changed |= assign(space.axes, direction, links[axis], space.domain.extents);
  });
  for_each_operand([&](ValueId value, const AxisLinks& links, int direction) {
    if (graph.values[value].kind != ValueKind::computed) return;
    const int axis = axis_following(links, space.axes[direction]);
    changed |= assign(values[value], direction, axis, graph.values[value].type.shape);
  });
  return changed;
}

}  // namespace

Axes declared_axes(const Value& value) {
  Axes axes = kNoAxes;
  const Shape& shape = value.type.shape;
  assign(axes, kSamples, value.batch_axis, shape);
  for (int direction = kRows; direction < kDirectionCount && value.row_axis != kNoAxis; ++direction) {
    const int axis = value.row_axis + direction - kRows;
    if (direction == kRows || axis + 1 < std::ssize(shape)) assign(axes, direction, axis, shape);
  }
  return axes;
}

bool NodeSpace::reduces(int output, int direction) const {
  return axes[direction] != kNoAxis && axis_following(domain.outputs[output], axes[direction]) == kNoAxis;
}

bool NodeSpace::is_sum(int output) const {
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    if (reduces(output, direction)) return true;
  }
  return false;
}

bool NodeSpace::is_spatial() const {
  return std::any_of(axes.begin() + kRows, axes.end(), [](int axis) { return axis != kNoAxis; });
}

bool GraphAxes::gathers(const Graph& graph, int node, int input, int direction) const {
  const int axis = values[graph.nodes[node].inputs[input]][direction];
  if (axis == kNoAxis) return false;
  const int link = nodes[node].domain.inputs[input][axis];
  return link == kNoAxis || link != nodes[node].axes[direction];
}

GraphAxes trace_axes(const Graph& graph) {
  GraphAxes result;
  for (const Value& value : graph.values) result.values.push_back(declared_axes(value));
  for (const Node& node : graph.nodes) {
    Signature signature = graph.signature(node);
    Domain domain = node.op->domain(signature);
    result.nodes.push_back({node.op, std::move(signature), std::move(domain), kNoAxes});
  }
  // Forward sweeps settle most; backward ones reach what is broadcast from something small.
  const int count = static_cast<int>(graph.nodes.size());
  for (bool changed = true; changed;) {
    changed = false;
    for (int step = 0; step < 2 * count; ++step) {
      const int index = step < count ? step : 2 * count - 1 - step;
      // Variables are whole on each device that has them, and so is their update.
      if (graph.nodes[index].phase == Phase::update) continue;
      changed |= exchange_axes(graph, graph.nodes[index], result.nodes[index], result.values);
    }
  }
  return result;
}

}  // namespace ortrain
