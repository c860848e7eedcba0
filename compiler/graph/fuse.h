// Rewrites a graph with the catalogue of fused kernels.
#pragma once

#include "runtime/backend.h"
#include "runtime/graph.h"

namespace ortrain {

// Convolutions and pools take in the normalisations and concatenations before them, and the sums, activations and
// splits after them; chains of formulas become one.
Graph fuse(Graph graph, const Backend& backend);

// Only the last of these.
Graph fuse_formulas(Graph graph);

// Convolutions take in the Moments of their results. It comes after recomputation, whose copies need no statistics.
Graph fuse_sums(Graph graph, const Backend& backend);

}  // namespace ortrain
