#include "compiler/graph/merge_updates.h"

#include <algorithm>
#include <utility>

#include "ops/cast.h"
#include "ops/elementwise.h"
#include "ops/update.h"

namespace ortrain {
namespace {

int owner_of_variable(const Value& variable, const Owners& owners) {
  const auto found = owners.groups.find(variable.group);
  return found == owners.groups.end() ? kHost : found->second;
}

bool narrows_variable(const Graph& graph, const Node& node) {
  const auto* formula = node.as<Elementwise>();
  return formula != nullptr && formula->expression.terms.size() == 1 && node.inputs.size() == 1 &&
         node.outputs.size() == 1 && size_of(formula->dtypes[0]) < size_of(DType::f32) &&
         graph.values[node.inputs[0]].kind == ValueKind::variable &&
         graph.values[node.inputs[0]].type == TensorType{formula->shape};
}

}  // namespace

Graph merge_casts(Graph graph, const Owners& owners) {
  std::map<int, size_t> place_by_owner;
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (narrows_variable(graph, node)) {
      const int owner = owner_of_variable(graph.values[node.inputs[0]], owners);
      if (const auto [first, is_new] = place_by_owner.try_emplace(owner, graph.nodes.size()); !is_new) {
        graph.nodes[first->second].inputs.push_back(node.inputs[0]);
        graph.nodes[first->second].outputs.push_back(node.outputs[0]);
        continue;
      }
      node.op = std::make_shared<const Cast>(graph.dtype(node.outputs[0]));
    }
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

Graph merge_updates(Graph graph, const Owners& owners) {
  const Uses uses(graph);
  const auto owner_of = [&](const Node& node) {
    return owner_of_variable(graph.values[node.inputs[Update::kScalars + 1]], owners);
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
