// Trades arithmetic for memory: the backward pass makes values again instead of keeping them.
#pragma once

#include <vector>

#include "runtime/graph.h"

namespace ortrain {

// Drops the results of cheap ops wherever that lowers what the backward pass keeps. Always worth doing.
Graph recompute_cheap_values(Graph graph);

// Results of expensive ops that can be made again from what stays kept, least arithmetic per byte first.
// Any number of them from the front may be dropped together.
std::vector<ValueId> recomputable_values(const Graph& graph);

// Makes each of the values a second time, just before the backward pass first reads it.
Graph recompute_values(Graph graph, const std::vector<ValueId>& values);

}  // namespace ortrain
