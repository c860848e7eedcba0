// The ways in which a strategy can share out a graph's work.
#pragma once

#include "compiler/split/partition.h"

namespace ortrain {

struct Candidate {
  Strategy strategy = Strategy::data;
  Grid grid;

  // "by samples over 4 devices"
  std::string describe() const;
};

// One for an explicit strategy, and several for the automatic one. Shares follow the devices' speeds.
// Throws an Error if the strategy cannot apply.
std::vector<Candidate> candidates_for(Strategy strategy, const Graph& graph, const std::vector<DeviceInfo>& devices);

// Shares as near the given ones as `limits` allow, where each limit is a fraction of the whole. If the limits add up to
// less than the whole, the shares follow them.
std::vector<double> limited_shares(const std::vector<double>& shares, const std::vector<double>& limits);

}  // namespace ortrain
