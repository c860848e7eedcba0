#include "compiler/graph/merge_updates.h"

#include <algorithm>

#include "ops/update.h"

namespace ortrain {

Graph merge_updates(Graph graph, const Owners& owners) {
  const Uses uses(graph);
  const auto owner_of = [&](const Node& node) {
    const auto found = owners.groups.find(graph.values[node.inputs[Update::kScalars + 1]].group);
    return found == owners.groups.end() ? kHost : found->second;
  };
  std::vector<Node> others;
  std::vector<Node> updates;
  for (Node& node : graph.nodes) {
    const auto is_read = [&](ValueId output) { return !uses.consumers[output].empty(); };
    if (node.as<Update>() == nullptr || std::ranges::any_of(node.outputs, is_read)) {
      others.push_back(std::move(node));
      continue;
    }
    const auto scalars_end = node.inputs.begin() + Update::kScalars;
    const auto alike = std::ranges::find_if(updates, [&](const Node& other) {
      return other.as<Update>()->rule == node.as<Update>()->rule && owner_of(other) == owner_of(node) &&
             std::equal(node.inputs.begin(), scalars_end, other.inputs.begin());
    });
    if (alike == updates.end()) {
      updates.push_back(std::move(node));
    } else {
      alike->layer = "optimizer";
      alike->inputs.insert(alike->inputs.end(), scalars_end, node.inputs.end());
      alike->outputs.insert(alike->outputs.end(), node.outputs.begin(), node.outputs.end());
    }
  }
  graph.nodes = std::move(others);
  graph.nodes.insert(graph.nodes.end(), updates.begin(), updates.end());
  return graph;
}

}  // namespace ortrain
