#include "compiler/graph/precision.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ops/dropout.h"
#include "ops/elementwise.h"
#include "ops/max_pool.h"
#include "ops/movement.h"
#include "ops/normalize.h"
#include "ops/resample.h"
#include "ops/update.h"

namespace ortrain {
namespace {

bool is_convolution(const Node& node) { return node.as<Convolution>() || node.as<ConvolutionWeightGradient>(); }

// Such an op cannot convert, so its operands are all narrow or none is.
bool only_moves(const Node& node) {
  return node.op->is_view() || node.as<Transpose>() || node.as<Concat>() || node.as<Split>();
}

// Whether the node's outputs are activations if its inputs are.
bool passes_activations(const Node& node) {
  return only_moves(node) || node.as<Convolution>() || node.as<Elementwise>() || node.as<Normalize>() ||
         node.as<NormalizeGradient>() || node.as<MaxPool>() || node.as<MaxPoolGradient>() || node.as<Dropout>() ||
         node.as<Resample>();
}

// Whether an input is a weight, a bias, a scale or a shift, or is broadcast like one.
bool is_parameter(const Graph& graph, const Node& node, int input) {
  if (const auto* op = node.as<Convolution>()) {
    return !is_activation(op->sources, input) && !(op->addend && input == op->addend_input());
  }
  if (const auto* op = node.as<ConvolutionWeightGradient>()) {
    const int first = op->first_strided_input();
    return input < first ? !is_activation(op->dense, input) : !is_activation(op->strided, input - first);
  }
  if (const auto* op = node.as<MaxPoolGradient>()) return input > 1 && input < op->addend_input();
  if (const auto* op = node.as<Elementwise>()) return graph.shape(node.inputs[input]) != op->shape;
  if (node.as<MaxPool>() || node.as<Normalize>()) return input > 0;
  return node.as<ChannelAffine>() && input > 1;
}

// The values from which activations lead to a convolution in the same pass. That leaves out the logits and the loss.
std::vector<bool> leading_to_convolutions(const Graph& graph) {
  const Uses uses(graph);
  std::vector<bool> leads(graph.values.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const bool passes_on =
        passes_activations(*node) && std::ranges::any_of(node->outputs, [&](ValueId v) { return leads[v]; });
    if (!is_convolution(*node) && !passes_on) continue;
    for (int input = 0; input < std::ssize(node->inputs); ++input) {
      const int producer = uses.producer[node->inputs[input]];
      if (producer >= 0 && graph.nodes[producer].phase == node->phase && !is_parameter(graph, *node, input)) {
        leads[node->inputs[input]] = true;
      }
    }
  }
  for (const Node& node : graph.nodes) {
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
      const ValueId value = node.inputs[input];
      const bool needs_f32 = is_parameter(graph, node, input) && !node.as<Elementwise>();
      if (needs_f32 || node.as<Update>() || uses.escapes[value]) leads[value] = false;
    }
  }
  return leads;
}

std::vector<bool> choose_narrow_values(const Graph& graph) {
  const std::vector<bool> leads = leading_to_convolutions(graph);
  std::vector<bool> narrow(graph.values.size());
  const auto is_narrow = [&](ValueId value) -> bool { return narrow[value]; };
  for (const Node& node : graph.nodes) {
    if (!node.as<Convolution>() && !(passes_activations(node) && std::ranges::any_of(node.inputs, is_narrow))) continue;
    for (const ValueId output : node.outputs) narrow[output] = leads[output] && graph.dtype(output) == DType::f32;
  }
  for (bool changed = true; changed;) {
    changed = false;
    for (const Node& node : graph.nodes) {
      if (!only_moves(node)) continue;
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
    if (const auto* convolution = node.as<Convolution>()) {
      ValueId& weight = node.inputs[convolution->weight_input()];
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
