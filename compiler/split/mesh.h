// Cuts along the samples and every spatial axis. Devices share out a graph by a mesh, and a device its part into tiles.
#pragma once

#include "compiler/split/axes.h"

namespace ortrain {

// A number for each direction.
using Counts = std::array<int64_t, kDirectionCount>;
// A mesh's box, by its position in each direction.
using Cell = Counts;
inline constexpr Counts kUncut{1, 1, 1, 1};

int64_t cell_count(const Counts& counts);
// Cells are numbered in row-major order.
Cell cell_at(const Counts& counts, int64_t number);

// Where one direction is cut. The edges ascend from 0 to the extent of the tensor that they are measured on.
using Edges = std::vector<int64_t>;

struct Mesh {
  std::array<Edges, kDirectionCount> edges{{{0, 1}, {0, 1}, {0, 1}, {0, 1}}};

  Counts counts() const;
};

// The range between two neighbouring edges, carried over to an axis of any extent. The ranges of all positions make up
// the axis, and some may be empty.
Range cut(const Edges& edges, int64_t position, int64_t extent);
// A cell's part of a node's domain. It is whole in the directions in which the node has no axis.
Region cut(const Mesh& mesh, const Cell& cell, const NodeSpace& space);

}  // namespace ortrain
