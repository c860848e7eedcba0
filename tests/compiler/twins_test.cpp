// A process lowers one team of each class, and must get what it would have got from lowering all.
#include <gtest/gtest.h>

#include <numeric>

#include "compiler/program/assign_memory.h"
#include "compiler/search/budget.h"
#include "runtime/error.h"
#include "tests/executor/disguised_backend.h"
#include "tests/executor/steps.h"

namespace ortrain::testing {
namespace {

// All that a device does, without the numbers of its buffers.
std::string work_of(const Program& program, int device) {
  std::string lines;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.device != device) continue;
    lines += text("\n{} of {} on {}", kind_of(program, instruction), instruction.layer, name_of(instruction.lane));
    for_each_span(instruction, [&](const Span& span, Access) {
      lines += text(", {} bytes at {} on {}", span.bytes, span.offset, program.buffers[span.buffer].device);
    });
    if (const auto* input = instruction.as<ReadInput>()) lines += to_string(input->region);
    if (const auto* all_reduce = instruction.as<AllReduce>()) {
      for (int member : all_reduce->members()) lines += text(" with {}", member);
    }
  }
  return lines;
}

// Gives how many devices were spared.
size_t expect_the_work_of_a_full_lowering(const Graph& step, const Counts& counts, const Disguise& disguise) {
  const auto count = static_cast<int>(cell_count(counts));
  DisguisedBackend backend(cpu_devices(count), disguise);
  Grid grid{std::vector<int>(count), std::vector<double>(count, 1), counts};
  std::iota(grid.devices.begin(), grid.devices.end(), 0);
  const Graph graph = finish_graph(fuse_for_planning(step, backend), {}, backend);
  const GraphAxes axes = trace_axes(graph);
  const Placement placement = partition(graph, axes, grid, {});
  const Twins twins = find_twins(graph, axes, grid, placement, {}, backend);
  if (twins.empty()) return 0;
  Program some = lower(graph, axes, placement, in_core(graph), backend, {}, twins);
  Program all = lower(graph, axes, placement, in_core(graph), backend, {});
  for (Program* program : {&some, &all}) {
    share_buffers(*program);
    assign_memory(*program);
  }
  EXPECT_EQ(some.arena_bytes, all.arena_bytes);
  for (int device = 0; device < count; ++device) {
    EXPECT_FALSE(twins.contains(device) && backend.devices()[device].rank == backend.rank());
    EXPECT_EQ(work_of(some, device), twins.contains(device) ? "" : work_of(all, device));
  }
  return twins.size();
}

TEST(Twins, LeaveTheWorkOfTheOtherDevicesAsItWas) {
  int with_twins = 0;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const Counts counts{4, 1 + seed % 2, 1 + seed / 2 % 2, 1};
    const Disguise disguise{.shares_host_memory = seed % 5 < 2, .devices_in_a_rank = 1, .rank = seed % 7 % 4};
    Graph graph = random_step(seed, true, 4).graph;
    std::erase_if(graph.outputs, [](const Output& output) { return output.name == "prediction"; });
    with_twins += int{expect_the_work_of_a_full_lowering(graph, counts, disguise) > 0};
  }
  EXPECT_GE(with_twins, 20);
}

TEST(Twins, AreAllButTheFirstTeamAndOneOfEachRunOfEqualOnes) {
  const auto spared = [](int64_t batch, const Counts& counts, int devices_in_a_rank) {
    const Graph graph = unet_step({.batch = batch, .has_inputs = false}).graph;
    return expect_the_work_of_a_full_lowering(graph, counts, {.devices_in_a_rank = devices_in_a_rank, .rank = 2});
  };
  EXPECT_EQ(spared(8, {8, 1, 1, 1}, 1), 6);
  EXPECT_EQ(spared(8, {8, 1, 1, 1}, 2), 4);
  EXPECT_EQ(spared(4, {4, 2, 1, 1}, 1), 4);
  // Two ranks hold three meshes.
  EXPECT_EQ(spared(9, {9, 2, 1, 1}, 3), 6);
  // The fifth device has two samples.
  EXPECT_EQ(spared(10, {9, 1, 1, 1}, 1), 5);
  EXPECT_EQ(spared(1, {1, 8, 1, 1}, 1), 0);
}

TEST(Twins, AreNoneWhereProcessesSendEachOtherMore) {
  const Graph inference = unet_step({.batch = 4, .train = false, .has_inputs = false}).graph;
  EXPECT_EQ(expect_the_work_of_a_full_lowering(inference, {4, 1, 1, 1}, {.devices_in_a_rank = 1}), 0);
  const Graph training = unet_step({.batch = 4, .has_inputs = false}).graph;
  EXPECT_EQ(
      expect_the_work_of_a_full_lowering(training, {4, 1, 1, 1}, {.has_all_reduce = false, .devices_in_a_rank = 1}), 0);
  DisguisedBackend backend(cpu_devices(4), {.devices_in_a_rank = 1});
  EXPECT_TRUE(make_plan(training, backend, {.strategy = Strategy::layers}).program->twins.empty());
}

TEST(Twins, EveryRankComesToTheSamePlan) {
  const Graph graph = unet_step({.batch = 5, .height = 64, .width = 32, .channels = 32, .has_inputs = false}).graph;
  for (const std::vector<int64_t>& memory : {std::vector<int64_t>{}, std::vector<int64_t>{3 << 20}}) {
    std::vector<Plan> plans;
    for (int rank : {0, 3, 4, 7, 9}) {
      DisguisedBackend backend(cpu_devices(10),
                               {.shares_host_memory = false, .latency = 3e-3, .devices_in_a_rank = 1, .rank = rank});
      const Plan& plan = plans.emplace_back(make_plan(graph, backend, {.memory = memory, .mesh = {2, 1}}));
      EXPECT_EQ(plan.program->twins.size(), 6);
      EXPECT_EQ(communication_of(*plan.program), communication_of(*plans[0].program));
      EXPECT_EQ(plan.program->arena_bytes, plans[0].program->arena_bytes);
      EXPECT_EQ(plan.predicted_seconds, plans[0].predicted_seconds);
      EXPECT_EQ(plan.devices[9].sent_bytes, plans[0].devices[9].sent_bytes);
      EXPECT_EQ(plan.devices[9].tiles > 0, !memory.empty());
    }
  }
}

}  // namespace
}  // namespace ortrain::testing
