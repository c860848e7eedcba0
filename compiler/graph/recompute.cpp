#include "compiler/graph/recompute.h"

#include <algorithm>
#include <climits>
#include <map>

namespace ortrain {
namespace {

int first_backward_node(const Graph& graph) {
  const auto found = std::ranges::find_if(graph.nodes, [](const Node& node) { return node.phase != Phase::forward; });
  return static_cast<int>(found - graph.nodes.begin());
}

// Whether the backward pass reads each value.
std::vector<bool> read_by_backward(const Graph& graph, const Uses& uses) {
  const int backward = first_backward_node(graph);
  std::vector<bool> read(graph.values.size());
  for (size_t value = 0; value < read.size(); ++value) {
    read[value] = !uses.consumers[value].empty() && uses.consumers[value].back() >= backward;
  }
  return read;
}

// Rewrites the backward pass to read copies of the dropped values. A copy serves until `reach` nodes have passed
// without reading it.
class Rewriter {
 public:
  Rewriter(Graph graph, std::vector<bool> dropped, int reach)
      : graph_(std::move(graph)), uses_(graph_), dropped_(std::move(dropped)), reach_(reach) {}

  Graph run() && {
    const int backward = first_backward_node(graph_);
    original_ = std::move(graph_.nodes);
    graph_.nodes.assign(original_.begin(), original_.begin() + backward);
    for (now_ = backward; now_ < std::ssize(original_); ++now_) {
      Node node = original_[now_];
      for (ValueId& input : node.inputs) input = available(input);
      graph_.nodes.push_back(std::move(node));
    }
    remove_dead_nodes(graph_);
    return std::move(graph_);
  }

 private:
  struct Remade {
    ValueId value = kNoValue;
    int last_read = 0;
  };

  ValueId available(ValueId value) {
    if (!dropped_[value]) return value;
    Remade& remade = remade_[value];
    if (remade.value == kNoValue || now_ - remade.last_read > reach_) {
      Node node = original_[uses_.producer[value]];
      for (ValueId& input : node.inputs) input = available(input);
      graph_.values.push_back(graph_.values[value]);
      node.outputs = {remade.value = static_cast<ValueId>(graph_.values.size()) - 1};
      graph_.nodes.push_back(std::move(node));
    }
    remade.last_read = now_;
    return remade.value;
  }

  Graph graph_;
  Uses uses_;
  std::vector<bool> dropped_;
  int reach_;
  std::vector<Node> original_;
  std::map<ValueId, Remade> remade_;
  int now_ = 0;
};

// Decides, in the forward pass's order, which results of cheap ops are dropped.
class CheapValues {
 public:
  explicit CheapValues(const Graph& graph)
      : graph_(graph), uses_(graph), kept_(read_by_backward(graph, uses_)), dropped_(graph.values.size()) {}

  std::vector<bool> choose() && {
    for (int index = 0, backward = first_backward_node(graph_); index < backward; ++index) {
      const ValueId value = graph_.nodes[index].outputs[0];
      if (kept_[value] && graph_.bytes(value) >= kLeastBytes && cost_of_dropping(value, 0) < graph_.bytes(value)) {
        drop(value, 0);
      }
    }
    return std::move(dropped_);
  }

 private:
  // Chains stay short, or a long residual path would be walked again for each of its blocks.
  static constexpr int kDeepest = 3;
  static constexpr int64_t kLeastBytes = 4096;
  static constexpr int64_t kImpossible = INT64_MAX / 64;

  bool is_free(ValueId value) const { return uses_.producer[value] < 0 || kept_[value]; }

  // The bytes that would have to be kept in its place.
  int64_t cost_of_dropping(ValueId value, int depth) const {
    const Node& node = graph_.nodes[uses_.producer[value]];
    if (depth >= kDeepest || !node.op->is_cheap() || node.outputs.size() != 1) return kImpossible;
    int64_t cost = 0;
    for (ValueId input : node.inputs) {
      // Pooling or reducing again would read much to save little.
      if (graph_.bytes(input) > 2 * graph_.bytes(value)) return kImpossible;
      if (!is_free(input)) cost += std::min(graph_.bytes(input), cost_of_dropping(input, depth + 1));
    }
    return cost;
  }

  void drop(ValueId value, int depth) {
    for (ValueId input : graph_.nodes[uses_.producer[value]].inputs) {
      if (is_free(input)) continue;
      if (graph_.bytes(input) >= kLeastBytes && cost_of_dropping(input, depth + 1) < graph_.bytes(input)) {
        drop(input, depth + 1);
      } else {
        kept_[input] = true;
        dropped_[input] = false;
      }
    }
    kept_[value] = false;
    dropped_[value] = true;
  }

  const Graph& graph_;
  Uses uses_;
  std::vector<bool> kept_;
  std::vector<bool> dropped_;
};

// Whether enough happens between a value's last forward reader and its first backward one for dropping it to help.
bool waits_long(const Graph& graph, const std::vector<int>& readers, int backward) {
  const auto late = std::ranges::lower_bound(readers, backward);
  if (late == readers.begin() || late == readers.end()) return false;
  const auto is_expensive = [](const Node& node) { return !node.op->is_cheap(); };
  return std::count_if(graph.nodes.begin() + late[-1] + 1, graph.nodes.begin() + *late, is_expensive) >= 3;
}

}  // namespace

Graph recompute_cheap_values(Graph graph) {
  constexpr int kReach = 6;
  std::vector<bool> dropped = CheapValues(graph).choose();
  return Rewriter(std::move(graph), std::move(dropped), kReach).run();
}

std::vector<ValueId> recomputable_values(const Graph& graph) {
  const Uses uses(graph);
  const int backward = first_backward_node(graph);
  const std::vector<bool> kept = read_by_backward(graph, uses);
  std::multimap<double, const Node*> by_cost;
  for (int index = 0; index < backward; ++index) {
    const Node& node = graph.nodes[index];
    const ValueId value = node.outputs[0];
    const bool has_inputs =
        std::ranges::all_of(node.inputs, [&](ValueId v) { return uses.producer[v] < 0 || kept[v]; });
    if (!node.op->is_cheap() && node.outputs.size() == 1 && has_inputs &&
        waits_long(graph, uses.consumers[value], backward)) {
      by_cost.emplace(node.op->flops(graph.signature(node)) / static_cast<double>(graph.bytes(value)), &node);
    }
  }
  std::vector<ValueId> chosen;
  std::vector<bool> dropped(graph.values.size());
  std::vector<bool> relied_on(graph.values.size());
  for (const auto& [cost, node] : by_cost) {
    const ValueId value = node->outputs[0];
    if (relied_on[value] || std::ranges::any_of(node->inputs, [&](ValueId v) -> bool { return dropped[v]; })) continue;
    for (ValueId input : node->inputs) relied_on[input] = true;
    dropped[value] = true;
    chosen.push_back(value);
  }
  return chosen;
}

Graph recompute_values(Graph graph, const std::vector<ValueId>& values) {
  std::vector<bool> dropped(graph.values.size());
  for (ValueId value : values) dropped[value] = true;
  return Rewriter(std::move(graph), std::move(dropped), INT_MAX).run();
}

}  // namespace ortrain
