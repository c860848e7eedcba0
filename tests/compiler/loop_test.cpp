// Whatever is stored, wherever it waits and however small the tiles are, loops give the plain answer.
#include "compiler/program/loop.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>

#include "compiler/program/assign_memory.h"
#include "compiler/program/schedule.h"
#include "compiler/program/verify.h"
#include "compiler/search/budget.h"
#include "compiler/split/strategy.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "tests/executor/disguised_backend.h"
#include "tests/executor/steps.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

// Stores `quarters` in four of the boundaries, each in a random tier, on a random one of the devices' layouts.
Plan random_plan(const Graph& given, Backend& backend, uint64_t seed, int quarters, int64_t room) {
  const std::vector<Candidate> candidates = candidates_for({}, given, backend.devices());
  const Candidate& candidate = candidates[mix(seed) % candidates.size()];
  const Owners owners =
      choose_owners(given, backend.devices(), {},
                    candidate.strategy == Strategy::layers ? candidate.grid.shares : std::vector<double>{});
  const Graph graph = finish_graph(fuse_for_planning(given, backend), owners, backend);
  const GraphAxes axes = trace_axes(graph);
  const Placement placement = partition(graph, axes, candidate.grid, owners);
  const PassPlanner planner(graph, axes, placement, false);
  std::vector<ValueId> stored = planner.boundaries();
  std::erase_if(stored, [&](ValueId value) { return uniform(seed, value) * 4 >= quarters; });
  Staging staging = in_core(graph);
  staging.stored = planner.storing(stored);
  staging.passes = *planner.passes(staging.stored, [](int) { return true; });
  staging.room.assign(backend.devices().size(), room);
  for (ValueId value : stored) {
    if (planner.can_spill(value)) staging.tiers[value] = static_cast<Tier>(mix(seed + value) % kTierCount);
  }
  Program program = lower(graph, axes, placement, staging, backend, {false, kMiB});
  share_buffers(program);
  assign_memory(program);
  schedule(program);
  return seal({std::move(program)}, budgets_for(backend, {}));
}

TEST(Loops, RandomGraphsInRandomPassesMatchThePlainEvaluation) {
  int64_t shared_bodies = 0;
  for (uint64_t seed = 400; seed < 460; ++seed) {
    SCOPED_TRACE(text("seed {}", seed));
    const Step step = random_step(seed);
    DisguisedBackend backend(cpu_devices(std::array{1, 1, 2, 4}[seed % 4]), {.shares_host_memory = seed % 3 != 0});
    const Plan plan = random_plan(step.graph, backend, seed, static_cast<int>(seed % 5), 2 * kKiB << seed % 3);
    expect_same_outcome(outcome(step, backend, plan), plain_outcome(step));
    for (const Instruction& instruction : plan.program->instructions) {
      const auto* loop = instruction.as<Loop>();
      if (loop != nullptr && cell_count(loop->tiles->counts()) > std::ssize(loop->tiles->bodies)) ++shared_bodies;
    }
  }
  EXPECT_GT(shared_bodies, 100);
}

TEST(Loops, RandomlyDelayedStreamsGiveTheSameBits) {
  const Step step = unet_step({.batch = 1, .height = 24, .width = 16, .levels = 0});
  const auto results = [&](bool delays) {
    DisguisedBackend backend(cpu_devices(2), {.delays = delays, .shares_host_memory = false});
    return outcome(step, backend, random_plan(step.graph, backend, 1, 4, 8 * kKiB), 2);
  };
  EXPECT_TRUE(results(true) == results(false));
}

TEST(Loops, ARunThatIsBrokenOffChangesNoVariable) {
  const Step step = unet_step({.batch = 1, .height = 48, .width = 32, .levels = 1});
  const auto backend = cpu_devices(2);
  const Plan plan = random_plan(step.graph, *backend, 1, 4, 8 * kKiB);
  Session session(*backend, step.variables);
  const Feed broken{.read = [](const std::string&, const Region&, void*) {},
                    .progress =
                        [](int64_t done, int64_t total) {
                          if (done == total) fail("stopped at the last tile");
                        }};
  expect_error([&] { session.start(plan, broken); }, {"stopped at the last tile"});
  for (const auto& [name, before] : step.variables) EXPECT_TRUE(session.variable(name) == before) << name;
  EXPECT_TRUE(session.run(plan, step.inputs).at("loss") == outcome(step, *backend, plan).at("loss"));
}

// Each kind of fault is planted in a sound loop that loads and stores, and must be caught.
void expect_caught(const std::string& words, const std::function<void(Tiles&, Loop&)>& plant) {
  Program program =
      *make_plan(unet_step({.batch = 1, .height = 256, .width = 64}).graph, *cpu_devices(1), {.memory = {300 * kKiB}})
           .program;
  const auto found = std::ranges::find_if(program.instructions, [](const Instruction& instruction) {
    const auto* loop = instruction.as<Loop>();
    if (loop == nullptr || cell_count(loop->tiles->counts()) <= std::ssize(loop->tiles->bodies)) return false;
    const Body& body = loop->tiles->bodies[0];
    return !body.stores.empty() && !body.loads.empty() && body.loads[0].operand != TileTransfer::kFeed;
  });
  ASSERT_NE(found, program.instructions.end());
  Loop& loop = std::get<Loop>(found->action);
  Tiles tiles = *loop.tiles;
  plant(tiles, loop);
  loop.tiles = std::make_shared<const Tiles>(std::move(tiles));
  try {
    verify(program);
    ADD_FAILURE() << "the fault was not caught: " << words;
  } catch (const InternalError& error) {
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

TEST(Loops, TheVerifierLooksInside) {
  expect_caught("repeats a tile", [](Tiles& tiles, Loop&) { tiles.classes[kRows][0].push_back(0); });
  expect_caught("lacks memory", [](Tiles&, Loop& loop) { loop.workspace.bytes /= 2; });
  expect_caught("outside its operand",
                [](Tiles& tiles, Loop&) { tiles.bodies[0].loads[0].motion.tracks.push_back({1, kRows, {0, 256}}); });
  expect_caught("never written", [](Tiles& tiles, Loop&) { tiles.bodies[0].program.variables.clear(); });
  expect_caught("what it stores", [](Tiles& tiles, Loop&) { tiles.bodies[0].program.instructions.clear(); });
}

}  // namespace
}  // namespace ortrain::testing
