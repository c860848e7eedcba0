// The order in which devices work through a graph that does not fit: in passes, each of which goes tile by tile.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "compiler/split/partition.h"

namespace ortrain {

// Either one node that runs whole, or nodes that run together on one tile after another. These make the pass's results
// from the inputs, from stored values and from earlier sums. What lies between never exists whole, so a node may stand
// in several passes.
struct Pass {
  std::vector<int> nodes;  // Ascending.
  // Of a pass in tiles: sums, stored values and outputs of the graph. Each is the result of one pass.
  std::vector<ValueId> results;

  bool is_tiled() const { return !results.empty(); }
};

std::vector<Pass> one_node_a_pass(const Graph& graph);

class PassPlanner {
 public:
  // Outputs that pass between processes cannot be handed over tile by tile, and so are stored.
  PassPlanner(const Graph& graph, const GraphAxes& axes, const Placement& placement, bool stores_outputs);

  // The values that must be stored if no pass is to repeat an expensive op, in the order in which they are made.
  const std::vector<ValueId>& boundaries() const { return boundaries_; }
  // By value: the given ones, and those that cannot be made again where they are read.
  std::vector<bool> storing(const std::vector<ValueId>& values) const;
  // Whether a stored value may wait outside its device.
  bool can_spill(ValueId value) const { return !is_read_whole_[value]; }

  // Hears of a node each time that it joins a pass in tiles.
  using Affords = std::function<bool(int node)>;
  // A result is put off until something needs it, so that it shares a pass with as many others as can be. Nothing if
  // a node is not afforded.
  std::optional<std::vector<Pass>> passes(const std::vector<bool>& stored, const Affords& affords) const;

 private:
  class Builder;

  bool is_sum(ValueId value) const;
  bool same_devices(int node, int other) const;
  void find_stretches();

  const Graph& graph_;
  const GraphAxes& axes_;
  const Placement& placement_;
  Uses uses_;
  std::vector<bool> is_large_;  // By node: whether it runs in tiles.
  std::vector<int> stretch_;    // By node. Within a stretch of the graph no expensive op follows another.
  std::vector<ValueId> boundaries_;
  std::vector<bool> always_stored_;
  std::vector<bool> is_read_whole_;
};

}  // namespace ortrain
