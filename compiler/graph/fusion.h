// What the rules of fusion work with.
#pragma once

#include <optional>
#include <utility>

#include "ops/window.h"
#include "runtime/graph.h"

namespace ortrain {

// What a node could read in place of a value.
struct Substitute {
  Sources sources;
  std::vector<ValueId> inputs;
};

// A graph under a sweep of one rule. The rule changes a node and its neighbours. It may meet nodes that it has already
// emptied or rewritten; these no longer match its pattern.
class Fusion {
 public:
  using Rule = void (*)(Fusion&, Node&);

  Fusion(Graph graph, const Backend& backend);

  void sweep(Rule rule);

  // A rule may change only the nodes that it has from here, or from producer(), since `uses` follows only those.
  Node& node_at(int index);
  // These give null where there is none.
  Node* producer(ValueId value) { return uses.producer[value] < 0 ? nullptr : &node_at(uses.producer[value]); }
  // The node that makes `value`, if nothing but one node reads it.
  Node* sole_producer(ValueId value);

  std::optional<int64_t> overhead(const Node& node) const {
    return backend_.overhead_bytes(*node.op, graph.signature(node));
  }
  // Whether the back end has a good kernel for the node.
  bool takes(const Node& node) const { return overhead(node).has_value(); }
  // Whether it has them for the nodes `after`, and moves fewer bytes with those than with the nodes `before`.
  bool pays(const std::vector<Node>& before, const std::vector<Node>& after) const;

  // The readers of `value`, in order, as they would be if they read the substitute. Nothing unless all of them can.
  std::optional<std::vector<Node>> readers_of(ValueId value, const Substitute& with) const;
  std::vector<Node> readers_of(ValueId value) const;
  void replace_readers(ValueId value, std::vector<Node> readers);
  // The node will run just before `place`, once the sweep is over.
  void insert_before(const Node& place, Node node);
  // The same for the nodes that `build` adds to the graph. It must not look at the others.
  void build_before(const Node& place, const std::function<void()>& build);
  ValueId new_value(TensorType type);

  Graph graph;
  Uses uses;

 private:
  void start_afresh();
  void follow_changes();
  std::optional<int64_t> moved_bytes(const std::vector<Node>& nodes) const;

  const Backend& backend_;
  std::vector<std::vector<Node>> inserted_;  // By the node that they go before.
  // By node: the inputs and outputs that `uses` knows it by.
  std::vector<std::pair<std::vector<ValueId>, std::vector<ValueId>>> known_;
  std::vector<int> lent_;  // The nodes that rules may have changed since.
  bool is_rewired_ = false;
};

// The node with another op.
template <typename T>
Node with_op(Node node, T op) {
  node.op = std::make_shared<const T>(std::move(op));
  return node;
}

// Gives `producer` a new op and the outputs of `consumer`, which is left with none and so is dead.
template <typename T>
void absorb(Node& producer, T op, Node& consumer) {
  producer = with_op(producer, std::move(op));
  producer.outputs = std::exchange(consumer.outputs, {});
}

// Only ungrouped convolutions take more than one.
inline constexpr size_t kMostSources = 6;

}  // namespace ortrain
