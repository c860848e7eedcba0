#include "models/onnx/wiring.h"

#include <algorithm>
#include <queue>

#include "runtime/error.h"

namespace ortrain {
namespace {

using Names = std::unordered_set<std::string>;

Names given_names(const OnnxGraph& graph) {
  Names names;
  for (const auto& [name, tensor] : graph.initializers) names.insert(name);
  for (const OnnxPort& input : graph.inputs) {
    if (!names.insert(input.name).second) fail("two inputs are called '{}'", input.name);
  }
  return names;
}

// The node's inputs, and what its subgraphs take from outside.
std::vector<std::string> values_read_by(const OnnxNode& node) {
  std::vector<std::string> values = node.inputs;
  for (const OnnxGraph* graph : node.subgraphs()) {
    Names own = given_names(*graph);
    for (const OnnxNode& inner : graph->nodes) own.insert(inner.outputs.begin(), inner.outputs.end());
    const auto note = [&](const std::string& value) {
      if (!own.contains(value)) values.push_back(value);
    };
    for (const OnnxNode& inner : graph->nodes) std::ranges::for_each(values_read_by(inner), note);
    for (const OnnxPort& output : graph->outputs) note(output.name);
  }
  std::erase(values, "");
  return values;
}

// For each node, those that it reads from.
std::vector<std::vector<size_t>> predecessors(const OnnxGraph& graph) {
  const Names given = given_names(graph);
  std::unordered_map<std::string, size_t> producers;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& output : graph.nodes[i].outputs) {
      if (!output.empty() && (given.contains(output) || !producers.emplace(output, i).second)) {
        fail("the value '{}' is defined twice", output);
      }
    }
  }
  for (const OnnxPort& output : graph.outputs) {
    if (!given.contains(output.name) && !producers.contains(output.name)) {
      fail("nothing computes the output '{}'", output.name);
    }
  }
  std::vector<std::vector<size_t>> result;
  for (const OnnxNode& node : graph.nodes) {
    result.emplace_back();
    for (const std::string& value : values_read_by(node)) {
      if (given.contains(value)) continue;
      if (!producers.contains(value)) fail("node '{}' reads '{}', which nothing defines", node.label(), value);
      result.back().push_back(producers.at(value));
    }
  }
  return result;
}

// Every node that still waits has a predecessor that does, so walking back must come round.
size_t node_on_cycle(const std::vector<std::vector<size_t>>& before, const std::vector<size_t>& waiting) {
  const auto waits = [&](size_t node) { return waiting[node] > 0; };
  size_t node = 0;
  while (!waits(node)) ++node;
  for (std::vector<bool> seen(before.size()); !seen[node]; node = *std::ranges::find_if(before[node], waits)) {
    seen[node] = true;
  }
  return node;
}

std::vector<const OnnxNode*> all_nodes(const OnnxGraph& graph) {
  std::vector<const OnnxNode*> nodes;
  for (const OnnxNode& node : graph.nodes) nodes.push_back(&node);
  return with_nested_nodes(nodes);
}

}  // namespace

void sort_nodes(OnnxGraph& graph) {
  const std::vector<std::vector<size_t>> before = predecessors(graph);
  std::vector<std::vector<size_t>> after(before.size());
  std::vector<size_t> waiting(before.size());
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t node = 0; node < before.size(); ++node) {
    for (const size_t earlier : before[node]) after[earlier].push_back(node);
    waiting[node] = before[node].size();
    if (waiting[node] == 0) ready.push(node);
  }
  std::vector<OnnxNode> sorted;
  while (!ready.empty()) {
    const size_t node = ready.top();
    ready.pop();
    sorted.push_back(std::move(graph.nodes[node]));
    for (const size_t later : after[node]) {
      if (--waiting[later] == 0) ready.push(later);
    }
  }
  if (sorted.size() < before.size()) {
    fail("the graph has a cycle: node '{}' depends on its own result. Export the model again",
         graph.nodes[node_on_cycle(before, waiting)].label());
  }
  graph.nodes = std::move(sorted);
}

std::vector<const OnnxNode*> nodes_needed_for(const OnnxGraph& graph, const std::vector<std::string>& values) {
  Names needed(values.begin(), values.end());
  std::vector<const OnnxNode*> nodes;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](const std::string& output) { return needed.contains(output); }))
      continue;
    nodes.push_back(&*node);
    for (std::string& value : values_read_by(*node)) needed.insert(std::move(value));
  }
  std::ranges::reverse(nodes);
  return nodes;
}

std::vector<const OnnxNode*> with_nested_nodes(const std::vector<const OnnxNode*>& nodes) {
  std::vector<const OnnxNode*> result;
  for (const OnnxNode* node : nodes) {
    for (const OnnxGraph* graph : node->subgraphs()) std::ranges::copy(all_nodes(*graph), std::back_inserter(result));
    result.push_back(node);
  }
  return result;
}

bool reads_elements(const OnnxNode& node, size_t slot) {
  return node.has_input(slot) && !node.is_any_of({"Shape", "Size"}) && !(node.type == "CastLike" && slot == 1);
}

Wiring::Wiring(const OnnxGraph& graph) {
  for (const OnnxNode* node : all_nodes(graph)) {
    for (const std::string& output : node->outputs) {
      if (!output.empty()) producers_[output] = node;
    }
    for (size_t slot = 0; slot < node->inputs.size(); ++slot) {
      if (reads_elements(*node, slot)) readers_[node->inputs[slot]].push_back({node, slot});
    }
  }
}

const OnnxNode* Wiring::producer(const std::string& value) const {
  const auto found = producers_.find(value);
  return found == producers_.end() ? nullptr : found->second;
}

const std::vector<Wiring::Reader>& Wiring::readers(const std::string& value) const {
  const auto found = readers_.find(value);
  return found == readers_.end() ? nobody_ : found->second;
}

FreshNames::FreshNames(const OnnxGraph& graph) : taken_(given_names(graph)) {
  for (const OnnxNode* node : all_nodes(graph)) {
    taken_.insert(node->name);
    taken_.insert(node->outputs.begin(), node->outputs.end());
  }
}

std::string FreshNames::like(const std::string& wish) {
  std::string name = wish;
  for (int64_t suffix = 2; !taken_.insert(name).second; ++suffix) name = text("{}_{}", wish, suffix);
  return name;
}

}  // namespace ortrain
