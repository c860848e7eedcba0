// Fusion and recomputation, each by itself: a graph in, a property out.
#include <gtest/gtest.h>

#include <algorithm>

#include "compiler/graph/fuse.h"
#include "compiler/graph/recompute.h"
#include "compiler/search/budget.h"
#include "runtime/error.h"
#include "tests/executor/steps.h"

namespace ortrain::testing {
namespace {

const UNetShape kDeep{.batch = 1, .height = 32, .width = 32, .channels = 4, .levels = 2};

// What the forward pass leaves for the backward one.
int64_t kept_bytes(const Graph& graph) {
  const auto backward =
      std::ranges::find_if(graph.nodes, [](const Node& node) { return node.phase != Phase::forward; }) -
      graph.nodes.begin();
  const Uses uses(graph);
  int64_t bytes = 0;
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    const std::vector<int>& readers = uses.consumers[value];
    if (uses.producer[value] >= 0 && uses.producer[value] < backward && !readers.empty() && readers.back() >= backward)
      bytes += graph.bytes(value);
  }
  return bytes;
}

int64_t expensive_nodes(const Graph& graph) {
  return std::ranges::count_if(graph.nodes, [](const Node& node) { return !node.op->is_cheap(); });
}

void expect_same_values(const Step& step, Graph rewritten) {
  expect_same_outcome(plain_outcome({std::move(rewritten), step.variables, step.inputs}), plain_outcome(step));
}

TEST(Fusion, KeepsTheValuesOfRandomGraphsAndNeverAddsANode) {
  const auto backend = cpu_devices(1);
  for (uint64_t seed = 300; seed < 320; ++seed) {
    SCOPED_TRACE(text("seed {}", seed));
    const Step step = random_step(seed);
    const Graph fused = fuse_sums(fuse(step.graph, *backend), *backend, false);
    EXPECT_LT(fused.nodes.size(), step.graph.nodes.size());
    expect_same_values(step, fused);
  }
}

TEST(Fusion, LeavesAUNetNoNormalisationOrConcatenationOfItsOwn) {
  const auto backend = cpu_devices(1);
  const Graph graph = unet_step(kDeep).graph;
  const Graph fused = finish_graph(fuse_for_planning(graph, *backend), {}, *backend);
  for (const Node& node : fused.nodes) {
    for (const char* absorbed : {"Normalize", "Moments", "Concat", "Split"}) EXPECT_NE(node.op->name(), absorbed);
  }
  EXPECT_LE(expensive_nodes(fused), expensive_nodes(graph));
}

TEST(Recomputation, OfCheapValuesKeepsLessAndRepeatsNothingExpensive) {
  const Step step = unet_step(kDeep);
  const Graph lean = recompute_cheap_values(step.graph);
  EXPECT_LT(kept_bytes(lean), 0.7 * kept_bytes(step.graph));
  EXPECT_LE(expensive_nodes(lean), expensive_nodes(step.graph));
  expect_same_values(step, lean);
}

TEST(Recomputation, EachFurtherValueCostsOneOpAndKeepsLess) {
  const Step step = unet_step(kDeep);
  const Graph fused = fuse_for_planning(step.graph, *cpu_devices(1));
  const std::vector<ValueId> values = recomputable_values(fused);
  ASSERT_GE(values.size(), 3);
  int64_t kept = kept_bytes(fused);
  for (int64_t count = 1; count <= std::ssize(values); ++count) {
    const Graph lean = recompute_values(fused, {values.begin(), values.begin() + count});
    EXPECT_EQ(expensive_nodes(lean), expensive_nodes(fused) + count);
    EXPECT_EQ(kept_bytes(lean), kept -= fused.bytes(values[count - 1]));
  }
  expect_same_values(step, recompute_values(fused, values));
}

}  // namespace
}  // namespace ortrain::testing
