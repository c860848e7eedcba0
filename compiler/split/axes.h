// Follows the inputs' samples, rows and columns through a graph, by asking each op for its domain.
#pragma once

#include <array>
#include <vector>

#include "runtime/graph.h"

namespace ortrain {

// The directions in which work is cut. Rows are the first spatial axis, and the other two follow them.
inline constexpr int kSamples = 0;
inline constexpr int kRows = 1;
inline constexpr int kDirectionCount = 4;

// For each direction, the axis that runs in it, or kNoAxis. Axes of extent 1 run in none.
using Axes = std::array<int, kDirectionCount>;

// Those of an input; any other value has none of its own.
Axes declared_axes(const Value& value);

// All that the planner needs to know of how a node splits.
struct NodeSpace {
  OpPtr op;
  Signature signature;
  Domain domain;
  Axes axes;  // Of the domain.

  Region reads(int input, const Region& part) const { return op->reads(signature, domain, input, part); }
  Region writes(int output, const Region& part) const { return ortrain::writes(signature, domain, output, part); }
  // Whether cutting in the direction, or in any, leaves the output with partial results.
  bool reduces(int output, int direction) const;
  bool is_sum(int output) const;
  // Whether the node has an axis in any spatial direction.
  bool is_spatial() const;
};

struct GraphAxes {
  std::vector<NodeSpace> nodes;
  std::vector<Axes> values;

  // Whether a node needs all of an input in a direction in which that input could be cut.
  bool gathers(const Graph& graph, int node, int input, int direction) const;
};

GraphAxes trace_axes(const Graph& graph);

}  // namespace ortrain
