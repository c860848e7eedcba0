#include "runtime/autodiff.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {

GradientBuilder::GradientBuilder(Graph& graph, Node node, std::vector<ValueId> output_gradients,
                                 std::vector<bool> wanted)
    : graph_(graph),
      node_(std::move(node)),
      output_gradients_(std::move(output_gradients)),
      wanted_(std::move(wanted)),
      input_gradients_(node_.inputs.size(), kNoValue) {}

void GradientBuilder::give(int input, ValueId gradient) {
  check(graph_.shape(gradient) == graph_.shape(node_.inputs[input]), "'{}' ({}) gives input {} a gradient of shape {}",
        node_.layer, node_.op->name(), input, to_string(graph_.shape(gradient)));
  if (wanted_[input]) input_gradients_[input] = gradient;
}

std::vector<ValueId> reverse_walk(Graph& graph, ValueId result, ValueId seed, const std::vector<ValueId>& sources,
                                  Adder add) {
  std::vector<bool> varies(graph.values.size());
  for (ValueId source : sources) varies[source] = true;
  for (const Node& node : graph.nodes) {
    if (std::ranges::none_of(node.inputs, [&](ValueId value) -> bool { return varies[value]; })) continue;
    for (ValueId value : node.outputs) varies[value] = true;
  }

  std::vector<ValueId> gradients(graph.values.size(), kNoValue);
  if (varies[result]) gradients[result] = seed;
  graph.phase = Phase::backward;
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    const Node node = graph.nodes[index];
    std::vector<ValueId> incoming;
    std::vector<bool> wanted;
    for (ValueId value : node.outputs) incoming.push_back(gradients[value]);
    for (ValueId value : node.inputs) wanted.push_back(varies[value]);
    if (std::ranges::count(incoming, kNoValue) == std::ssize(incoming) || std::ranges::count(wanted, true) == 0)
      continue;

    graph.layer = node.layer;
    GradientBuilder builder(graph, node, std::move(incoming), std::move(wanted));
    node.op->differentiate(builder);
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      const ValueId given = builder.input_gradients()[input];
      ValueId& total = gradients[node.inputs[input]];
      if (given != kNoValue) total = total == kNoValue ? given : add(graph, total, given);
    }
  }

  std::vector<ValueId> answers;
  for (ValueId source : sources) answers.push_back(gradients[source]);
  return answers;
}

}  // namespace ortrain
