#include "runtime/graph.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {
namespace {

ValueId append(Graph& graph, Value value) {
  if (std::ssize(value.type.shape) > kMaxRank) {
    fail("'{}' has a tensor of {} axes; the limit is {}", value.name.empty() ? graph.layer : value.name,
         value.type.shape.size(), kMaxRank);
  }
  element_count(value.type.shape);  // Refuses impossible sizes.
  graph.values.push_back(std::move(value));
  return static_cast<ValueId>(graph.values.size()) - 1;
}

std::string label(const Graph& graph, ValueId id) {
  const Value& value = graph.values[id];
  return value.name.empty() ? text("%{}", id) : value.name;
}

std::string typed_label(const Graph& graph, ValueId id) {
  return text("{}: {} {}", label(graph, id), name_of(graph.dtype(id)), to_string(graph.shape(id)));
}

}  // namespace

ValueId Graph::add_input(std::string name, TensorType type, int batch_axis, int row_axis) {
  return append(*this, {.type = std::move(type),
                        .kind = ValueKind::input,
                        .name = std::move(name),
                        .batch_axis = batch_axis,
                        .row_axis = row_axis});
}

ValueId Graph::add_variable(std::string name, TensorType type, std::string group) {
  if (group.empty()) group = name;
  return append(*this, {std::move(type), ValueKind::variable, std::move(name), std::move(group)});
}

ValueId Graph::add_constant(Tensor tensor) {
  auto shared = std::make_shared<const Tensor>(std::move(tensor));
  return append(*this, {.type = shared->type(), .kind = ValueKind::constant, .constant = shared});
}

std::vector<ValueId> Graph::add_node(OpPtr op, std::vector<ValueId> inputs) {
  Node node{std::move(op), std::move(inputs), {}, layer, phase};
  std::vector<TensorType> types;
  try {
    types = node.op->infer(signature(node).inputs);
  } catch (const Error& error) {
    fail("'{}' ({}): {}", layer, node.op->name(), error.what());
  }
  for (TensorType& type : types) node.outputs.push_back(append(*this, {.type = std::move(type)}));
  nodes.push_back(std::move(node));
  return nodes.back().outputs;
}

Signature Graph::signature(const Node& node) const {
  Signature signature;
  signature.inputs.reserve(node.inputs.size());
  for (ValueId value : node.inputs) signature.inputs.push_back(values.at(value).type);
  for (ValueId value : node.outputs) signature.outputs.push_back(values.at(value).type);
  return signature;
}

Uses::Uses(const Graph& graph)
    : producer(graph.values.size(), -1), consumers(graph.values.size()), escapes(graph.values.size()) {
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    for (ValueId value : graph.nodes[index].outputs) producer[value] = index;
    for (ValueId value : graph.nodes[index].inputs) {
      if (consumers[value].empty() || consumers[value].back() != index) consumers[value].push_back(index);
    }
  }
  for (const Output& output : graph.outputs) escapes[output.value] = true;
  for (const Assignment& assignment : graph.assignments) escapes[assignment.value] = true;
}

void remove_dead_nodes(Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  for (const Output& output : graph.outputs) needed[output.value] = true;
  for (const Assignment& assignment : graph.assignments) needed[assignment.value] = true;
  std::vector<Node> alive;
  alive.reserve(graph.nodes.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](ValueId value) -> bool { return needed[value]; })) continue;
    for (ValueId value : node->inputs) needed[value] = true;
    alive.push_back(std::move(*node));
  }
  std::ranges::reverse(alive);
  graph.nodes = std::move(alive);
}

std::string to_string(const Graph& graph) {
  std::string result;
  for (const Node& node : graph.nodes) {
    std::string outputs;
    std::string inputs;
    for (ValueId value : node.outputs) outputs += (outputs.empty() ? "" : ", ") + typed_label(graph, value);
    for (ValueId value : node.inputs) inputs += (inputs.empty() ? "" : ", ") + label(graph, value);
    result += text("{} = {} ({})  # {}\n", outputs, node.op->describe(), inputs, node.layer);
  }
  for (const Output& output : graph.outputs)
    result += text("output {} = {}\n", output.name, label(graph, output.value));
  for (const Assignment& assignment : graph.assignments) {
    result += text("{} := {}\n", label(graph, assignment.variable), label(graph, assignment.value));
  }
  return result;
}

std::string dot_string(const std::string& words) {
  std::string result = "\"";
  for (char letter : words) {
    if (letter == '"' || letter == '\\' || letter == '\n') result += '\\';
    result += letter == '\n' ? 'n' : letter;
  }
  return result + '"';
}

std::string to_dot(const Graph& graph) {
  const Uses uses(graph);
  std::string result = "digraph ortrain {\n  node [shape=box];\n";
  const auto source = [&](ValueId value) {
    return uses.producer[value] >= 0 ? text("n{}", uses.producer[value]) : text("v{}", value);
  };
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    if (uses.producer[value] >= 0 || (uses.consumers[value].empty() && !uses.escapes[value])) continue;
    result += text("  v{} [shape=ellipse, label={}];\n", value, dot_string(label(graph, value)));
  }
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    result += text("  n{} [label={}{}];\n", index, dot_string(node.layer + "\n" + node.op->name()),
                   node.phase == Phase::forward ? "" : ", style=dashed");
    for (ValueId value : node.inputs) {
      result += text("  {} -> n{} [label=\"{}\"];\n", source(value), index, to_string(graph.shape(value)));
    }
  }
  for (size_t index = 0; index < graph.outputs.size(); ++index) {
    const Output& output = graph.outputs[index];
    result += text("  o{0} [shape=ellipse, label={1}];\n  {2} -> o{0};\n", index, dot_string(output.name),
                   source(output.value));
  }
  return result + "}\n";
}

}  // namespace ortrain
