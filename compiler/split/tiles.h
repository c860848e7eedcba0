// Runs a graph that changes no variable tile by tile, so that memory follows the budget and not the image.
#pragma once

#include <optional>

#include "compiler/search/budget.h"

namespace ortrain {

// Each device takes one tile at a time, and computes of every node just what the region rules say the tile needs, so
// there are no seams. A reduction over the image, such as InstanceNorm's, is summed up on the host in a pass over all
// tiles, and is then an input of the later passes.
class Tiling {
 public:
  // A plan with the largest tiles that fit, or else with the smallest. Its program is that of the fullest round of
  // tiles. Nothing if the graph cannot be tiled.
  static std::optional<Plan> plan(const Graph& fused, Backend& backend, const Budgets& budgets);

 private:
  // In the coordinates of the largest input, a range for each direction.
  using Tile = Region;

  // The nodes whose parts a pass's tiles share out, and a graph whose outputs are their results.
  struct Pass {
    Graph graph;
    std::vector<int> sinks;
    bool reduces = false;
  };

  struct Round {
    Plan plan;
    std::map<std::string, std::vector<Region>> owned;  // Of each output.
  };

  friend class TileRunner;

  static std::string result_name(ValueId value);

  Tiling(Graph graph, Budgets budgets);
  void divide_into_passes();
  Shape tile_shape(int64_t side) const;
  std::vector<Tile> tiles(int64_t side) const;
  Part owned_part(int node, const Tile& tile) const;
  Round compile(const Pass& pass, const std::vector<Tile>& tiles, Backend& backend) const;
  Plan probe(int64_t side, Backend& backend) const;

  Graph graph_;
  GraphAxes axes_;
  Budgets budgets_;
  Shape extents_;
  std::vector<Pass> passes_;
  int64_t side_ = 0;
};

}  // namespace ortrain
