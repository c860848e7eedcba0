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

// Sums are taken by the kernel that has their terms at hand, and passes that read the same tensors become one, wherever
// the back end then moves fewer bytes. It comes after recomputation, whose copies need no sums. With `spares_memory`,
// nothing is stored that could be made on the way.
Graph fuse_sums(Graph graph, const Backend& backend, bool spares_memory);

// Only of these: sums of formulas, and all such sums of the same tensors, become one FormulaSums.
class Fusion;
void fuse_formula_sums(Fusion& fusion);

}  // namespace ortrain
