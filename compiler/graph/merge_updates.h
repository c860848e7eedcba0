#pragma once

#include "compiler/split/colocation.h"

namespace ortrain {

// Makes one node of the Update nodes that run on the same devices, at the end of the graph.
Graph merge_updates(Graph graph, const Owners& owners);

// Makes one Cast of the narrow copies of variables that live on the same devices, where the first of them was made.
Graph merge_casts(Graph graph, const Owners& owners);

}  // namespace ortrain
