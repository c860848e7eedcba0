// The order and the pieces in which a device works through its parts, and where values wait in between.
#pragma once

#include <vector>

#include "compiler/program/program.h"
#include "compiler/split/partition.h"

namespace ortrain {

// Nodes that run piece by piece together. What only they read never exists whole.
struct Stage {
  std::vector<int> nodes;
  int pieces = 1;
};

struct Staging {
  std::vector<Stage> stages;
  // By value. An input that is not on the device tier is read from the feed whenever it is needed.
  std::vector<Tier> tiers;
};

// Every node by itself, whole, with every value on its device.
Staging one_node_a_stage(const Graph& graph);
// Stages as long as can be: each ends where a reduction over all pieces is needed, or where pieces would have to repeat
// an expensive op for their margins.
Staging longest_stages(const Graph& graph, const GraphAxes& axes);

// By value: whether it is computed and must outlast the pieces of its stage.
std::vector<bool> stored_values(const Graph& graph, const std::vector<Stage>& stages);

// The most pieces that a part can be cut into.
int64_t most_pieces(const NodeSpace& space, const Region& part);

// One piece of a stage on a device: for each node, the part that it answers for, and the part that it computes, which
// is wider by what later nodes of the stage need.
struct Piece {
  std::vector<Part> owned;
  std::vector<Part> computed;
};

// Cuts by samples first and then by rows, so that every piece is contiguous. Pieces with no work are left out.
std::vector<Piece> cut_into_pieces(const Graph& graph, const GraphAxes& axes, const Stage& stage,
                                   const std::vector<Region>& parts, const std::vector<bool>& stored);

// Cuts a part into the rows for which `is_local` holds and, after them, those at its edges, so that the halo can travel
// while the interior is computed. Gives the part itself where that would not pay.
std::vector<Region> interior_first(const NodeSpace& space, const Region& part,
                                   const std::function<bool(const Region&)>& is_local);

}  // namespace ortrain
