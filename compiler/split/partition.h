// Gives every node's work and every variable their devices.
#pragma once

#include <optional>
#include <vector>

#include "compiler/split/colocation.h"
#include "compiler/split/mesh.h"

namespace ortrain {

// Devices, laid out along the samples and the spatial axes.
struct Grid {
  std::vector<int> devices;  // Ascending.
  std::vector<double> shares;
  Counts counts = kUncut;
  // The cells of one machine's devices make a box of this many, so that few halos cross the network.
  Counts block = kUncut;
  // A node that is shorter in a direction than the grid, and has less arithmetic than this, is not cut there.
  double replicate_below_flops = 0;

  // Of the device at that position in `devices`.
  Cell cell_of(int64_t position) const;
};

// Gives each device about its share, with edges where pooling windows begin if that keeps the balance.
Mesh mesh_of(const Grid& grid, const Graph& graph, const GraphAxes& axes);
// What the device in a cell computes of a node that has no owner.
Region part_in(const Grid& grid, const Mesh& mesh, const Cell& cell, const NodeSpace& space);
// By node: the device that runs all of it, if any.
std::vector<std::optional<int>> owners_of_nodes(const Graph& graph, const Owners& owners);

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

// The longest extent that an input has in each direction.
Counts input_extents(const Graph& graph);
// The layers that need a whole axis of a tensor that is split over the grid.
std::vector<std::string> gathering_layers(const Graph& graph, const GraphAxes& axes, const Grid& grid);

}  // namespace ortrain
