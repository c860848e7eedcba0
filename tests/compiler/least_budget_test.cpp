// Near the least budget, programs stay small enough to plan at once, and the budget that is named is about the least.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "compiler/program/loop.h"
#include "compiler/search/budget.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/resample.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "tests/executor/steps.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

ValueId convolved(Graph& graph, ValueId x, int64_t dilation) {
  const Shape extents = spatial_extents(graph.shape(x));
  const Shape filter = activation_shape(4, Shape(extents.size(), 3), graph.shape(x).back());
  const ValueId weight = graph.add_variable("weight" + std::to_string(x), {filter});
  const Window window(extents.size(), {3, 1, dilation, dilation});
  return graph.add(Convolution(Convolution::Direction::forward, window, extents, 1, false), {x, weight});
}

size_t most_bodies(const Plan& plan) {
  size_t most = 0;
  for (const Instruction& instruction : plan.program->instructions) {
    if (const auto* loop = instruction.as<Loop>()) most = std::max(most, loop->tiles->bodies.size());
  }
  return most;
}

TEST(LeastBudget, AVolumeWithWideMarginsHasFewClassesOfTiles) {
  Graph graph;
  ValueId x = graph.add_input("x", {{1, 400, 400, 400, 4}}, 0, 1);
  for (int layer = 0; layer < 4; ++layer) x = convolved(graph, x, 8);
  graph.outputs.push_back({"y", x});
  const Plan plan = make_plan(graph, *cpu_devices(1), {.memory = {kKiB}, .disk = 0});
  EXPECT_LE(most_bodies(plan), 5 * 5 * 5);
  EXPECT_LT(plan.devices[0].planned_bytes, graph.bytes(x) / 30);
}

// The plan in 1 KiB for a convolution whose result is added to itself as the layer 'picked' picks it.
Plan plan_picking(const std::function<int64_t(int64_t position, int64_t side)>& pick) {
  constexpr int64_t kSide = 2048;
  std::vector<int64_t> picks;
  for (int64_t position = 0; position < kSide; ++position) picks.push_back(pick(position, kSide));
  const auto map = std::make_shared<const AxisMap>(AxisMap::picking(kSide, picks));
  Graph graph;
  const ValueId x = convolved(graph, graph.add_input("x", {{1, kSide, kSide, 4}}, 0, 1), 1);
  graph.layer = "picked";
  graph.outputs.push_back({"y", add(graph, x, resample(graph, x, {nullptr, map, map, nullptr}))});
  return make_plan(graph, *cpu_devices(1), {.memory = {kKiB}, .disk = 0});
}

int64_t mirrored(int64_t position, int64_t side) { return side - 1 - position; }

TEST(LeastBudget, AMirroredReadDoesNotMakeAClassOfEachTile) { EXPECT_LE(most_bodies(plan_picking(mirrored)), 20 * 20); }

TEST(LeastBudget, ARefusalNamesTheLayerThatReadsFromAfar) {
  const auto rolled = [](int64_t position, int64_t side) { return (position + 1) % side; };
  for (const Plan& plan : {plan_picking(mirrored), plan_picking(rolled)})
    expect_error([&] { require_fit(plan); }, {"'picked' reads from across the image"});

  const Plan shifted = plan_picking([](int64_t position, int64_t side) { return std::min(position + 8, side - 1); });
  const Step step = unet_step({.batch = 1, .height = 1024, .width = 1024, .levels = 2, .has_inputs = false});
  for (const Plan& plan : {shifted, make_plan(step.graph, *cpu_devices(1), {.memory = {kKiB}})}) {
    EXPECT_FALSE(plan.fits);
    EXPECT_EQ(plan.obstacle, "");
  }
}

TEST(LeastBudget, ALongSignalIsNotCutIntoCrumbs) {
  Graph graph;
  graph.outputs.push_back({"y", convolved(graph, graph.add_input("x", {{1, 4'000'000, 4}}, 0, 1), 1)});
  EXPECT_LE(make_plan(graph, *cpu_devices(1), {.memory = {16 * kKiB}}).devices[0].tiles, 4096);
}

TEST(LeastBudget, WhatPassesBetweenDevicesGoesInFewSlabs) {
  const Step step =
      unet_step({.batch = 1, .height = 8192, .width = 8192, .levels = 1, .train = false, .has_inputs = false});
  const Plan plan = make_plan(step.graph, *cpu_devices(2), {.strategy = Strategy::layers, .memory = {kKiB}});
  EXPECT_LT(plan.program->instructions.size(), 20000);
}

TEST(LeastBudget, CountsOnTheCoarseLevelsBeingStored) {
  const Step step =
      unet_step({.batch = 1, .height = 160, .width = 160, .levels = 3, .batch_statistics = false, .has_inputs = false});
  const auto plan_in = [&](int64_t bytes) {
    return make_plan(step.graph, *cpu_devices(1), {.memory = {bytes}, .disk = 0});
  };
  const int64_t least = plan_in(kKiB).devices[0].planned_bytes;
  EXPECT_TRUE(plan_in(least).fits);
  EXPECT_FALSE(plan_in(least * 8 / 10).fits);
}

TEST(LeastBudget, WhatIsNamedForUnequalBudgetsDoesForAllDevices) {
  const Step step = unet_step(
      {.batch = 1, .height = 1024, .width = 1024, .levels = 1, .batch_statistics = false, .has_inputs = false});
  for (const std::vector<int64_t>& memory : {std::vector{16 * kKiB, kKiB}, {kKiB, 16 * kKiB}}) {
    PlanOptions options{.strategy = Strategy::layers, .memory = memory, .disk = 0};
    const Plan refused = make_plan(step.graph, *cpu_devices(2), options);
    options.memory = {least_budget(refused)};
    expect_error([&] { require_fit(refused); }, {text("--memory {}MiB", ceil_div(options.memory[0], kMiB))});
    EXPECT_TRUE(make_plan(step.graph, *cpu_devices(2), options).fits);
  }
}

TEST(LeastBudget, MuchRepeatedWorkIsToldOf) {
  const Step step = unet_step({.batch = 1, .height = 1024, .width = 1024, .levels = 1, .has_inputs = false});
  const auto is_told = [&](int64_t disk) {
    const Plan plan = make_plan(step.graph, *cpu_devices(1), {.memory = {2 * kMiB}, .disk = disk});
    return plan.notes.back().find("times the arithmetic") != std::string::npos;
  };
  EXPECT_TRUE(is_told(0));
  EXPECT_FALSE(is_told(kGiB));
}

}  // namespace
}  // namespace ortrain::testing
