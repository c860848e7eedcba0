// Finds the processes that would run the same program on other samples, so that one of them is lowered for all.
#pragma once

#include <map>

#include "compiler/split/partition.h"

namespace ortrain {

// Devices that are not lowered, each with the lowered device whose work equals its own.
using Twins = std::map<int, int>;

// A team is the fewest processes that have some samples to themselves.
// If teams meet only in all-reduces over all devices, neighbouring teams with equal shards and `room` make a class. The
// back end's own team stands for its class, and the first team for any other. So all ranks lower programs that differ
// only in the numbers of their devices and samples, and they come to the same decisions.
Twins find_twins(const Graph& graph, const GraphAxes& axes, const Grid& grid, const Placement& placement,
                 const std::vector<int64_t>& room, const Backend& backend);

Placement without_twins(const Placement& placement, const Twins& twins);

}  // namespace ortrain
