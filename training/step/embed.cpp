#include "training/step/embed.h"

#include <algorithm>

namespace ortrain {

BoundOutput embed(Graph& host, BoundModel part, const std::vector<ValueId>& inputs, const NamedTensors* constants) {
  Graph& graph = part.graph;
  BoundOutput output = part.outputs.front();
  graph.outputs = {{"value", output.value}, {"logits", output.logits}};
  remove_dead_nodes(graph);

  std::vector<ValueId> places(graph.values.size(), kNoValue);
  for (size_t i = 0; i < inputs.size(); ++i) places[part.inputs[i]] = inputs[i];
  const auto place_of = [&](ValueId id) {
    if (places[id] != kNoValue) return places[id];
    const Value& value = graph.values[id];
    if (value.kind == ValueKind::variable && constants != nullptr)
      return places[id] = host.add_constant(constants->at(value.name));
    const auto same = std::ranges::find_if(host.values, [&](const Value& other) {
      return value.kind == ValueKind::variable && other.kind == value.kind && other.name == value.name;
    });
    places[id] = static_cast<ValueId>(same - host.values.begin());
    if (same == host.values.end()) host.values.push_back(value);
    return places[id];
  };
  const std::string layer = host.layer;
  for (const Node& node : graph.nodes) {
    std::vector<ValueId> operands;
    for (const ValueId input : node.inputs) operands.push_back(place_of(input));
    host.layer = node.layer;
    const std::vector<ValueId> results = host.add_node(node.op, std::move(operands));
    for (size_t i = 0; i < results.size(); ++i) places[node.outputs[i]] = results[i];
  }
  host.layer = layer;
  output.value = place_of(output.value);
  output.logits = place_of(output.logits);
  return output;
}

BoundOutput FixedModel::add_to(Graph& graph, const std::vector<ValueId>& inputs) const {
  std::vector<Shape> shapes;
  for (const ValueId input : inputs) shapes.push_back(graph.shape(input));
  return embed(graph, model.bind(shapes), inputs, &weights);
}

}  // namespace ortrain
