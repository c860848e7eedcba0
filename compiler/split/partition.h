// Gives every node's work and every variable their devices.
#pragma once

#include <vector>

#include "compiler/split/axes.h"
#include "compiler/split/colocation.h"

namespace ortrain {

// Devices in groups that share out the samples; within a group they share out the rows.
struct Grid {
  std::vector<int> devices;  // Group after group, ascending.
  int bands = 1;             // Devices in a group.
  std::vector<double> shares;
  // A node with fewer rows than bands and less arithmetic than this is computed whole in each band instead.
  double replicate_below_flops = 0;
};

// A device's part of a node. It may be empty: the device then only joins the node's collectives.
struct Share {
  int device = 0;
  Region part;
};

struct Placement {
  std::vector<std::vector<Share>> shares;  // By node. Devices with equal parts are replicas.
  std::vector<std::vector<int>> homes;     // By value: the devices that hold a variable.
};

// What has an owner runs whole on it. The rest is cut along the grid, and replicated where it has no such axis.
Placement partition(const Graph& graph, const GraphAxes& axes, const Grid& grid, const Owners& owners);

// The layers that need a whole axis of a tensor that is split over the grid.
std::vector<std::string> gathering_layers(const Graph& graph, const GraphAxes& axes, const Grid& grid);

}  // namespace ortrain
