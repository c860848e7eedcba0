#include "compiler/graph/fusion.h"

#include <algorithm>

#include "ops/convolution.h"
#include "ops/max_pool.h"

namespace ortrain {
namespace {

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
    possible = substitute(sources, 1, first, node, value, with) && sources[0].activation.is_rectifier();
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

}  // namespace

Fusion::Fusion(Graph graph, const Backend& backend) : graph(std::move(graph)), uses(Graph()), backend_(backend) {
  start_afresh();
}

void Fusion::start_afresh() {
  remove_dead_nodes(graph);
  uses = Uses(graph);
  inserted_.assign(graph.nodes.size(), {});
  known_.resize(graph.nodes.size());
  for (size_t index = 0; index < known_.size(); ++index) {
    known_[index].first = graph.nodes[index].inputs;
    known_[index].second = graph.nodes[index].outputs;
  }
  is_rewired_ = false;
}

Node& Fusion::node_at(int index) {
  lent_.push_back(index);
  return graph.nodes[index];
}

// Brings `uses` up to date.
void Fusion::follow_changes() {
  uses.producer.resize(graph.values.size(), -1);
  uses.consumers.resize(graph.values.size());
  uses.escapes.resize(graph.values.size());
  // First, since a node may have handed its outputs to an earlier one.
  for (const int index : lent_) {
    const std::vector<ValueId>& before = known_[index].second;
    for (const ValueId value : before) {
      if (uses.producer[value] == index && graph.nodes[index].outputs != before) uses.producer[value] = -1;
    }
  }
  for (const int index : lent_) {
    const Node& now = graph.nodes[index];
    auto& [inputs, outputs] = known_[index];
    if (now.inputs == inputs && now.outputs == outputs) continue;
    for (const ValueId value : inputs) std::erase(uses.consumers[value], index);
    for (const ValueId value : now.inputs) {
      std::vector<int>& readers = uses.consumers[value];
      const auto place = std::ranges::lower_bound(readers, index);
      if (place == readers.end() || *place != index) readers.insert(place, index);
    }
    for (const ValueId value : now.outputs) uses.producer[value] = std::max(uses.producer[value], index);
    inputs = now.inputs;
    outputs = now.outputs;
    is_rewired_ = true;
  }
  lent_.clear();
}

void Fusion::sweep(Rule rule) {
  std::vector<ValueId> outputs;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    Node& node = node_at(index);
    outputs = node.outputs;
    rule(*this, node);
    if (node.outputs != outputs || uses.producer.size() != graph.values.size()) follow_changes();
  }
  follow_changes();
  if (!is_rewired_ && std::ranges::all_of(inserted_, std::ranges::empty)) return;
  std::vector<Node> nodes;
  nodes.reserve(graph.nodes.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    std::ranges::move(inserted_[index], std::back_inserter(nodes));
    nodes.push_back(std::move(graph.nodes[index]));
  }
  graph.nodes = std::move(nodes);
  start_afresh();
}

Node* Fusion::sole_producer(ValueId value) {
  return uses.consumers[value].size() == 1 && !uses.escapes[value] ? producer(value) : nullptr;
}

std::optional<int64_t> Fusion::moved_bytes(const std::vector<Node>& nodes) const {
  int64_t bytes = 0;
  for (const Node& node : nodes) {
    if (!takes(node)) return std::nullopt;
    bytes += *overhead(node);
    for (const ValueId value : node.inputs) bytes += graph.bytes(value);
    for (const ValueId value : node.outputs) bytes += graph.bytes(value);
  }
  return bytes;
}

bool Fusion::pays(const std::vector<Node>& before, const std::vector<Node>& after) const {
  return moved_bytes(after).value_or(INT64_MAX) < moved_bytes(before).value_or(INT64_MAX);
}

std::vector<Node> Fusion::readers_of(ValueId value) const {
  std::vector<Node> readers;
  for (const int consumer : uses.consumers[value]) readers.push_back(graph.nodes[consumer]);
  return readers;
}

std::optional<std::vector<Node>> Fusion::readers_of(ValueId value, const Substitute& with) const {
  if (uses.escapes[value]) return std::nullopt;
  std::vector<Node> readers = readers_of(value);
  for (Node& reader : readers) {
    std::optional<Node> node = reading(reader, value, with);
    if (!node || !takes(*node)) return std::nullopt;
    reader = std::move(*node);
  }
  return readers;
}

void Fusion::replace_readers(ValueId value, std::vector<Node> readers) {
  for (size_t i = 0; i < readers.size(); ++i) node_at(uses.consumers[value][i]) = std::move(readers[i]);
}

void Fusion::insert_before(const Node& place, Node node) {
  inserted_[&place - graph.nodes.data()].push_back(std::move(node));
}

void Fusion::build_before(const Node& place, const std::function<void()>& build) {
  std::vector<Node>& inserted = inserted_[&place - graph.nodes.data()];
  graph.layer = place.layer;
  graph.phase = place.phase;
  // Swapping leaves the nodes where they are, so references to them hold.
  graph.nodes.swap(inserted);
  build();
  graph.nodes.swap(inserted);
}

ValueId Fusion::new_value(TensorType type) {
  graph.values.push_back({.type = std::move(type)});
  return static_cast<ValueId>(graph.values.size()) - 1;
}

}  // namespace ortrain
