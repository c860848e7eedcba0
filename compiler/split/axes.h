// Follows the inputs' samples, rows and columns through a graph, by asking each op for its domain.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "runtime/graph.h"

namespace ortrain {

// The directions in which work is cut. Rows are the first spatial axis, and the other two follow them.
inline constexpr int kSamples = 0;
inline constexpr int kRows = 1;
inline constexpr int kDirectionCount = 4;

// For each direction, the axis that runs in it, or kNoAxis. Axes of extent 1 run in none.
using Axes = std::array<int, kDirectionCount>;

// All that the planner needs to know of how a node splits.
struct NodeSpace {
  OpPtr op;
  Signature signature;
  Domain domain;
  Axes axes;  // Of the domain.

  Region reads(int input, const Region& part) const { return op->reads(signature, domain, input, part); }
  Region writes(int output, const Region& part) const { return ortrain::writes(signature, domain, output, part); }
  // Whether cutting in the direction leaves the output, or any output, with partial results.
  bool reduces(int output, int direction) const;
  bool reduces(int direction) const;
};

struct GraphAxes {
  std::vector<NodeSpace> nodes;
  std::vector<Axes> values;

  // Whether a node needs all of an input in a direction in which that input could be cut.
  bool gathers(const Graph& graph, int node, int input, int direction) const;
};

GraphAxes trace_axes(const Graph& graph);

// Given the parts that some of `nodes` must compute, widens all their parts until each also computes what the later
// ones read of it. An absent part is no work.
using Part = std::optional<Region>;
void widen_to_needs(const Graph& graph, const GraphAxes& axes, const std::vector<int>& nodes, std::vector<Part>& parts);

}  // namespace ortrain
