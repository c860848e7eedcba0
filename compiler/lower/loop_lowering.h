// Emits a pass in tiles: a loop on each of its devices, and what comes before and after them.
#pragma once

#include "compiler/lower/context.h"

namespace ortrain {

// By stored value and device: all that the device's loops read of it. It keeps that much, so that loops need nothing
// from other devices.
using Reaches = std::map<ValueId, std::map<int, Region>>;
Reaches reaches_of(const Graph& graph, const GraphAxes& axes, const Placement& placement, const Staging& staging);

// Outputs of the graph that are neither stored nor sums are handed over here, tile by tile.
void lower_loops(const LoweringContext& context, const Pass& pass, const Reaches& reaches);

// The most that a device should hold at a time of a stored value that it only passes on.
int64_t slab_bytes(const Staging& staging);

}  // namespace ortrain
