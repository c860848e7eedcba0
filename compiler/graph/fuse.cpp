#include "compiler/graph/fuse.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/max_pool.h"
#include "ops/movement.h"
#include "ops/normalize.h"

namespace ortrain {
namespace {

constexpr size_t kMostSources = 6;

// The node that makes `value`, if nothing but one node reads it.
Node* sole_producer(Graph& graph, const Uses& uses, ValueId value) {
  const bool is_private = uses.producer[value] >= 0 && uses.consumers[value].size() == 1 && !uses.escapes[value];
  return is_private ? &graph.nodes[uses.producer[value]] : nullptr;
}

bool is_plain_sum(const Graph& graph, const Node& node) {
  const auto* formula = node.as<Elementwise>();
  return formula != nullptr && formula->is_sum() && node.inputs[0] != node.inputs[1] &&
         graph.values[node.inputs[0]].type == graph.values[node.outputs[0]].type &&
         graph.values[node.inputs[1]].type == graph.values[node.outputs[0]].type;
}

// The convolution of a node whose result is not yet activated, split or measured.
const Convolution* open_convolution(const Node* node) {
  const auto* convolution = node != nullptr ? node->as<Convolution>() : nullptr;
  const bool is_open = convolution != nullptr && node->outputs.size() == 1 && convolution->activation.is_identity();
  return is_open ? convolution : nullptr;
}

// Gives `producer` a new op and the outputs of `consumer`, which is left with none and so is dead.
template <typename T>
void absorb(Node& producer, T op, Node& consumer) {
  producer.op = std::make_shared<const T>(std::move(op));
  producer.outputs = std::exchange(consumer.outputs, {});
}

// The gradient through a normalisation's statistics is a line in x, which NormalizeGradient can add itself.
void join_normalize_gradients(Graph& graph, const Uses& uses, const Backend& /*backend*/, Node& sum) {
  if (!is_plain_sum(graph, sum)) return;
  const Node* direct = sole_producer(graph, uses, sum.inputs[0]);
  const Node* line = sole_producer(graph, uses, sum.inputs[1]);
  if (direct == nullptr || line == nullptr || direct->as<NormalizeGradient>() == nullptr ||
      direct->inputs.size() != 4 || line->as<Normalize>() == nullptr ||
      !line->as<Normalize>()->activation.is_identity() || line->inputs[0] != direct->inputs[1] ||
      graph.shape(line->inputs[1]) != graph.shape(direct->inputs[2])) {
    return;
  }
  sum.op = direct->op;
  sum.inputs = direct->inputs;
  sum.inputs.insert(sum.inputs.end(), {line->inputs[1], line->inputs[2]});
}

void absorb_addend(Graph& graph, const Uses& uses, const Backend& /*backend*/, Node& sum) {
  if (!is_plain_sum(graph, sum)) return;
  const int later = uses.producer[sum.inputs[0]] > uses.producer[sum.inputs[1]] ? 0 : 1;
  Node* producer = sole_producer(graph, uses, sum.inputs[later]);
  const auto take = [&](auto op) {
    if (std::exchange(op.addend, true)) return;
    producer->inputs.push_back(sum.inputs[1 - later]);
    absorb(*producer, std::move(op), sum);
  };
  if (const Convolution* convolution = open_convolution(producer)) {
    take(*convolution);
  } else if (producer != nullptr && producer->as<MaxPoolGradient>() != nullptr) {
    take(*producer->as<MaxPoolGradient>());
  }
}

void absorb_activation(Graph& graph, const Uses& uses, const Backend& /*backend*/, Node& node) {
  const auto* formula = node.as<Elementwise>();
  if (formula == nullptr || !formula->as_activation() || graph.shape(node.inputs[0]) != formula->shape) return;
  Node* producer = sole_producer(graph, uses, node.inputs[0]);
  if (open_convolution(producer) == nullptr) return;
  Convolution fused = *open_convolution(producer);
  fused.activation = *formula->as_activation();
  absorb(*producer, std::move(fused), node);
}

void absorb_split(Graph& graph, const Uses& uses, const Backend& /*backend*/, Node& node) {
  const auto* split = node.as<Split>();
  if (split == nullptr || split->axis + 1 != std::ssize(graph.shape(node.inputs[0])) ||
      split->extents.size() > kMostSources || std::ranges::count(split->extents, 0) > 0) {
    return;
  }
  Node* producer = sole_producer(graph, uses, node.inputs[0]);
  const Convolution* convolution = open_convolution(producer);
  if (convolution == nullptr || convolution->addend || convolution->groups != 1) return;
  Convolution fused = *convolution;
  fused.split = split->extents;
  absorb(*producer, std::move(fused), node);
}

void absorb_moments(Graph& graph, const Uses& uses, const Backend& /*backend*/, Node& node) {
  if (node.as<Moments>() == nullptr || uses.producer[node.inputs[0]] < 0) return;
  Node& producer = graph.nodes[uses.producer[node.inputs[0]]];
  if (producer.as<Convolution>() == nullptr || producer.outputs.size() != 1) return;
  Convolution fused = *producer.as<Convolution>();
  fused.statistics = node.as<Moments>()->statistics;
  node.outputs.insert(node.outputs.begin(), producer.outputs[0]);
  absorb(producer, std::move(fused), node);
}

// What a node could read in place of a value.
struct Substitute {
  Sources sources;
  std::vector<ValueId> inputs;
};

// Replaces `value` among the sources that start at input `first`. False if they become too many.
bool substitute(Sources& sources, size_t most, int first, Node& node, ValueId value, const Substitute& with) {
  Sources result;
  for (const Source& source : sources) {
    if (source.is_plain() && node.inputs[first] == value) {
      result.insert(result.end(), with.sources.begin(), with.sources.end());
      node.inputs.insert(node.inputs.erase(node.inputs.begin() + first), with.inputs.begin(), with.inputs.end());
      first += std::ssize(with.inputs);
    } else {
      result.push_back(source);
      first += source.input_count();
    }
  }
  sources = std::move(result);
  return sources.size() <= most;
}

// The node reading the substitute, if it then has no more need of `value`.
std::optional<Node> reading(Node node, ValueId value, const Substitute& with) {
  bool possible = false;
  const auto in_pool = [&](auto op, int first) {
    Sources sources{op.source};
    possible = substitute(sources, 1, first, node, value, with);
    op.source = sources[0];
    node.op = std::make_shared<const decltype(op)>(std::move(op));
  };
  if (node.as<Convolution>() != nullptr) {
    Convolution op = *node.as<Convolution>();
    possible = substitute(op.sources, op.groups == 1 ? kMostSources : 1, 0, node, value, with);
    node.op = std::make_shared<const Convolution>(std::move(op));
  } else if (node.as<ConvolutionWeightGradient>() != nullptr) {
    ConvolutionWeightGradient op = *node.as<ConvolutionWeightGradient>();
    const size_t most = op.groups == 1 ? kMostSources : 1;
    possible = substitute(op.dense, most, 0, node, value, with) &&
               substitute(op.strided, most, op.first_strided_input(), node, value, with);
    node.op = std::make_shared<const ConvolutionWeightGradient>(std::move(op));
  } else if (node.as<MaxPool>() != nullptr) {
    in_pool(*node.as<MaxPool>(), 0);
  } else if (node.as<MaxPoolGradient>() != nullptr) {
    in_pool(*node.as<MaxPoolGradient>(), 1);
  }
  if (!possible || std::ranges::count(node.inputs, value) > 0) return std::nullopt;
  return node;
}

// It pays only if the value need not exist at all, so either every reader takes the substitute or none does.
void dissolve(Graph& graph, const Uses& uses, const Backend& backend, ValueId value, const Substitute& with) {
  if (uses.escapes[value]) return;
  std::vector<Node> rewritten;
  for (int consumer : uses.consumers[value]) {
    std::optional<Node> node = reading(graph.nodes[consumer], value, with);
    if (!node || !backend.overhead_bytes(*node->op, graph.signature(*node))) return;
    rewritten.push_back(std::move(*node));
  }
  for (size_t i = 0; i < rewritten.size(); ++i) graph.nodes[uses.consumers[value][i]] = std::move(rewritten[i]);
}

void dissolve_concat(Graph& graph, const Uses& uses, const Backend& backend, Node& node) {
  if (node.as<Concat>() == nullptr || node.as<Concat>()->axis + 1 != std::ssize(graph.shape(node.outputs[0])) ||
      std::ranges::any_of(node.inputs, [&](ValueId input) { return graph.bytes(input) == 0; })) {
    return;
  }
  dissolve(graph, uses, backend, node.outputs[0], {Sources(node.inputs.size()), node.inputs});
}

void dissolve_normalize(Graph& graph, const Uses& uses, const Backend& backend, Node& node) {
  if (node.as<Normalize>() == nullptr) return;
  dissolve(graph, uses, backend, node.outputs[0], {{{true, node.as<Normalize>()->activation}}, node.inputs});
}

// A rule changes a node and its neighbours. Within one sweep it may meet nodes that it has already emptied or
// rewritten; these no longer match its pattern.
void sweep(Graph& graph, const Backend& backend, void (*rule)(Graph&, const Uses&, const Backend&, Node&)) {
  Uses uses(graph);
  for (Node& node : graph.nodes) {
    const std::vector<ValueId> outputs = node.outputs;
    rule(graph, uses, backend, node);
    if (node.outputs != outputs) uses = Uses(graph);
  }
  remove_dead_nodes(graph);
}

}  // namespace

Graph fuse(Graph graph, const Backend& backend) {
  remove_dead_nodes(graph);
  absorb_activations(graph);
  remove_dead_nodes(graph);
  for (auto* rule : {join_normalize_gradients, absorb_addend, absorb_activation, absorb_split, dissolve_concat,
                     dissolve_normalize}) {
    sweep(graph, backend, rule);
  }
  return fuse_formulas(std::move(graph));
}

Graph fuse_sums(Graph graph, const Backend& backend) {
  sweep(graph, backend, absorb_moments);
  return graph;
}

}  // namespace ortrain
