// Who computes which box: meshes, placements, passes and tiles.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "compiler/search/budget.h"
#include "compiler/search/estimate.h"
#include "compiler/split/strategy.h"
#include "runtime/error.h"
#include "tests/executor/steps.h"

namespace ortrain::testing {
namespace {

Grid grid_of(const Counts& counts) {
  Grid grid{std::vector<int>(cell_count(counts)), std::vector<double>(cell_count(counts), 1), counts};
  std::iota(grid.devices.begin(), grid.devices.end(), 0);
  return grid;
}

struct Placed {
  Placed(Graph given, const Grid& grid)
      : graph(std::move(given)), axes(trace_axes(graph)), placement(partition(graph, axes, grid, {})) {}

  Graph graph;
  GraphAxes axes;
  Placement placement;
};

Graph fused_unet(const UNetShape& shape) { return fuse_for_planning(unet_step(shape).graph, *cpu_devices(1)); }

TEST(Cut, TheRangesOfAllPositionsMakeUpAnAxisOfAnyExtent) {
  for (const Edges& edges : {Edges{0, 16, 32, 48, 50}, Edges{0, 0, 3, 7, 7}, Edges{0, 512, 1024, 1500}}) {
    for (int64_t extent = 1; extent < 3100; ++extent) {
      int64_t reached = 0;
      for (int64_t position = 0; position + 1 < std::ssize(edges); ++position) {
        const Range range = cut(edges, position, extent);
        ASSERT_TRUE(range.begin == reached && range.end >= reached) << extent;
        reached = range.end;
      }
      ASSERT_EQ(reached, extent);
    }
  }
}

TEST(Cut, EqualCellsStayEqualOnALevelThatUnpaddedWindowsHaveCropped) {
  const Edges edges{0, 256, 512, 768, 1024, 1280, 1536, 1792, 2048};
  for (int64_t position = 1; position < 7; ++position) EXPECT_EQ(cut(edges, position, 2048 / 4 - 13).size(), 64);
}

TEST(Partition, EveryPointOfEveryNodeBelongsToOnePartAndItsReplicas) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const Placed placed(random_step(seed).graph, grid_of({2, 1 + int64_t(seed % 3), 3, 2}));
    for (size_t node = 0; node < placed.graph.nodes.size(); ++node) {
      std::vector<Region> parts;
      int64_t points = 0;
      for (const Share& share : placed.placement.shares[node]) {
        if (std::ranges::count(parts, share.part) > 0) continue;
        for (const Region& other : parts) ASSERT_TRUE(is_empty(intersect(other, share.part))) << seed;
        points += element_count(parts.emplace_back(share.part));
      }
      ASSERT_EQ(points, element_count(placed.axes.nodes[node].domain.extents)) << seed;
    }
  }
}

TEST(Partition, PoolingNeedsNoHaloOnAnyAxis) {
  const Placed placed(fused_unet({.batch = 1, .height = 404, .width = 604}), grid_of({1, 2, 3, 1}));
  const Uses uses(placed.graph);
  for (size_t node = 0; node < placed.graph.nodes.size(); ++node) {
    if (placed.graph.nodes[node].op->name() != "MaxPool") continue;
    const int maker = uses.producer[placed.graph.nodes[node].inputs[0]];
    for (int device = 0; device < 6; ++device) {
      EXPECT_EQ(placed.axes.nodes[node].reads(0, placed.placement.shares[node][device].part),
                placed.axes.nodes[maker].writes(0, placed.placement.shares[maker][device].part));
    }
  }
}

TEST(Candidates, AMachinesDevicesAreNeighbours) {
  Graph graph;
  graph.add_input("volume", {{1, 64, 64, 64, 1}}, 0, 1);
  std::vector<DeviceInfo> devices(64, {.flops_per_second = 1});
  for (int device = 0; device < 64; ++device) devices[device].machine = device / 8;
  const Grid grid = candidates_for({.mesh = {4, 4, 4}}, graph, devices)[0].grid;
  std::set<Cell> cells;
  for (int device = 0; device < 64; ++device) {
    cells.insert(grid.cell_of(device));
    for (int direction = kRows; direction < kDirectionCount; ++direction)
      EXPECT_EQ(grid.cell_of(device)[direction] / 2, grid.cell_of(device / 8 * 8)[direction] / 2);
  }
  EXPECT_EQ(cells.size(), 64);
}

TEST(Estimate, IsNearTheCompiledProgram) {
  const Graph graph = unet_step({.batch = 2, .height = 512, .width = 512, .channels = 16}).graph;
  const auto backend = cpu_devices(4);
  const Graph finished = finish_graph(fuse_for_planning(graph, *backend), {}, *backend);
  for (const Shape& mesh : {Shape{1, 1}, Shape{2, 1}, Shape{2, 2}}) {
    const Grid grid = candidates_for({.mesh = mesh}, graph, backend->devices())[0].grid;
    const Estimate about = estimate(finished, trace_axes(finished), grid, {}, *backend);
    const Plan plan = make_plan(graph, *backend, {.mesh = mesh});
    EXPECT_NEAR(about.seconds / plan.predicted_seconds, 1, 0.25) << to_string(mesh);
    EXPECT_NEAR(about.bytes[0] / plan.devices[0].planned_bytes, 1, 0.25) << to_string(mesh);
  }
}

// How often the passes run the graph's expensive ops, at most.
int64_t repeats(const UNetShape& shape, bool stores) {
  const Placed placed(fused_unet(shape), grid_of(kUncut));
  const PassPlanner planner(placed.graph, placed.axes, placed.placement, false);
  const std::vector<bool> stored = planner.storing(stores ? planner.boundaries() : std::vector<ValueId>{});
  const std::vector<Pass> passes = *planner.passes(stored, [](int) { return true; });
  std::vector<int64_t> runs(placed.graph.nodes.size());
  for (const Pass& pass : passes) {
    for (int node : pass.nodes) runs[node] += placed.graph.nodes[node].op->is_cheap() ? 0 : 1;
  }
  return std::ranges::max(runs);
}

TEST(Passes, WithAllBoundariesStoredNothingExpensiveIsRepeated) { EXPECT_EQ(repeats({}, true), 1); }

TEST(Passes, WithNothingStoredEachSumThatIsNeededCostsOne) {
  EXPECT_EQ(repeats({.train = false, .batch_statistics = false}, false), 1);
  // The Dice term's sums come before the gradients.
  EXPECT_EQ(repeats({.batch_statistics = false}, false), 2);
  // Six layers' statistics come before the prediction.
  EXPECT_EQ(repeats({.levels = 1, .train = false}, false), 7);
}

TEST(Tiles, ThoseOfTheInteriorShareOneForm) {
  const Placed placed(fused_unet({.batch = 1, .height = 4096, .width = 64, .batch_statistics = false}),
                      grid_of(kUncut));
  const PassPlanner planner(placed.graph, placed.axes, placed.placement, false);
  const std::vector<Pass> passes = *planner.passes(planner.storing({}), [](int) { return true; });
  const Pass& longest = *std::ranges::max_element(passes, {}, [](const Pass& pass) { return pass.nodes.size(); });
  const Tiling tiling(placed.graph, placed.axes, placed.placement, longest, 0);
  const Edges edges = tiling.mesh({1, 128, 64, 1}).edges[kRows];
  std::set<Shape> forms;
  for (int64_t position = 0; position < 32; ++position)
    forms.insert(tiling.form(kRows, tiling.slice(kRows, edges, position)));
  EXPECT_EQ(forms.size(), 3);
}

}  // namespace
}  // namespace ortrain::testing
