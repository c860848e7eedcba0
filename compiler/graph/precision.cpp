#include "compiler/graph/precision.h"

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/split/axes.h"
#include "ops/elementwise.h"

namespace ortrain {
namespace {

// The values from which activations lead to a product in the same pass. That leaves out the logits and the loss.
std::vector<bool> leading_to_products(const Graph& graph) {
  const Uses uses(graph);
  std::vector<bool> leads(graph.values.size());
  std::vector<bool> needs_f32 = uses.escapes;
  // By their places, since nodes that are run again in the backward pass keep the forward phase.
  const auto backward =
      std::ranges::find_if(graph.nodes, [](const Node& node) { return node.phase != Phase::forward; });
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const Narrowing narrowing = node->op->narrowing();
    const bool passes_on =
        narrowing == Narrowing::multiplies ||
        (narrowing != Narrowing::never && std::ranges::any_of(node->outputs, [&](ValueId v) { return leads[v]; }));
    const Signature signature = graph.signature(*node);
    for (int input = 0; input < std::ssize(node->inputs); ++input) {
      const ValueId value = node->inputs[input];
      const InputRole role = node->op->role(signature, input);
      const bool is_of_this_pass =
          node.base() <= backward || graph.nodes.begin() + (uses.producer[value] + 1) > backward;
      if (passes_on && is_of_this_pass && role == InputRole::activation) leads[value] = true;
      if (role == InputRole::weight || role == InputRole::parameter) needs_f32[value] = true;
    }
  }
  for (size_t value = 0; value < leads.size(); ++value) leads[value] = leads[value] && !needs_f32[value];
  return leads;
}

bool may_be_summed_across_devices(const NodeSpace& space, int output) {
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    if (space.reduces(output, direction)) return true;
  }
  return false;
}

std::vector<bool> choose_narrow_values(const Graph& graph) {
  const std::vector<bool> leads = leading_to_products(graph);
  const GraphAxes axes = trace_axes(graph);
  std::vector<bool> narrow(graph.values.size());
  const auto is_narrow = [&](ValueId value) -> bool { return narrow[value]; };
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const Narrowing narrowing = node.op->narrowing();
    if (narrowing == Narrowing::never) continue;
    if (narrowing != Narrowing::multiplies && std::ranges::none_of(node.inputs, is_narrow)) continue;
    for (int output = 0; output < std::ssize(node.outputs); ++output) {
      const ValueId value = node.outputs[output];
      narrow[value] =
          leads[value] && graph.dtype(value) == DType::f32 && !may_be_summed_across_devices(axes.nodes[index], output);
    }
  }
  for (bool changed = true; changed;) {
    changed = false;
    for (const Node& node : graph.nodes) {
      if (node.op->narrowing() != Narrowing::moves) continue;
      std::vector<ValueId> operands = node.inputs;
      operands.insert(operands.end(), node.outputs.begin(), node.outputs.end());
      if (std::ranges::all_of(operands, is_narrow) || std::ranges::none_of(operands, is_narrow)) continue;
      for (const ValueId operand : operands) narrow[operand] = false;
      changed = true;
    }
  }
  return narrow;
}

// An Elementwise states its outputs' types itself.
void restate_types(const Graph& graph, Node& node) {
  const auto* op = node.as<Elementwise>();
  if (op == nullptr) return;
  std::vector<DType> dtypes;
  for (const ValueId output : node.outputs) dtypes.push_back(graph.dtype(output));
  if (dtypes != op->dtypes) node.op = std::make_shared<const Elementwise>(op->expression, op->shape, dtypes);
}

}  // namespace

Graph narrow_activations(Graph graph, Precision precision) {
  if (precision != Precision::bf16 && precision != Precision::fp16) return graph;
  const DType dtype = precision == Precision::bf16 ? DType::bf16 : DType::f16;
  const std::vector<bool> narrow = choose_narrow_values(graph);
  for (size_t value = 0; value < narrow.size(); ++value) {
    if (narrow[value]) graph.values[value].type.dtype = dtype;
  }

  std::map<ValueId, ValueId> casts;
  for (Node& node : std::exchange(graph.nodes, {})) {
    restate_types(graph, node);
    const Signature signature = graph.signature(node);
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
      if (node.op->role(signature, input) != InputRole::weight) continue;
      ValueId& weight = node.inputs[input];
      graph.layer = node.layer;
      graph.phase = node.phase;
      if (!casts.contains(weight)) casts[weight] = cast(graph, weight, dtype);
      weight = casts[weight];
    }
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

}  // namespace ortrain
