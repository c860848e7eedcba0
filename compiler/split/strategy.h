// The ways in which a strategy can share out a graph's work.
#pragma once

#include "compiler/split/partition.h"

namespace ortrain {

struct Candidate {
  Strategy strategy = Strategy::data;
  Grid grid;

  // "by samples over 4 devices"; a mesh is given with as many axes as the images have.
  std::string describe(int spatial_rank) const;
};

// Of the graph's images; 0 if it has none.
int spatial_rank(const Graph& graph);

// Every layout of the devices that the strategy and the mesh allow. Shares follow the devices' speeds.
// Throws an Error if they cannot apply.
std::vector<Candidate> candidates_for(const PlanOptions& options, const Graph& graph,
                                      const std::vector<DeviceInfo>& devices);

// Shares as near the given ones as `limits` allow, where each limit is a fraction of the whole. If the limits add up to
// less than the whole, the shares follow them.
std::vector<double> limited_shares(const std::vector<double>& shares, const std::vector<double>& limits);

}  // namespace ortrain
