// Any box of a value reaches any device, from wherever its fragments lie.
#include "compiler/lower/storage.h"

#include <gtest/gtest.h>

#include "compiler/program/assign_memory.h"
#include "compiler/program/schedule.h"
#include "compiler/search/budget.h"
#include "tests/executor/disguised_backend.h"
#include "tests/executor/steps.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

const Shape kShape{2, 12, 15, 3};

// Nine devices hold a 3x3 mesh of a value, and the middle one fetches a box of it.
Plan fetching(const Region& box, Tier tier, Backend& backend) {
  Graph graph;
  graph.values.push_back({.type = {kShape}});
  ProgramBuilder builder(backend, INT64_MAX);
  Storage storage(graph, builder, false);
  for (int device = 0; device < 9; ++device) {
    const Region part{{0, 2}, {device / 3 * 4, device / 3 * 4 + 4}, {device % 3 * 5, device % 3 * 5 + 5}, {0, 3}};
    const Fragment given = builder.allocate(storage.operand(0, part), device, BufferRole::activations);
    builder.read_input("x", given);
    Fragment home = builder.allocate(given.operand, device, BufferRole::activations, tier);
    if (tier != Tier::device)
      home.blocks = {{0, 1, 2}, {part[1].begin, part[1].end}, {part[2].begin, part[2].begin + 2, part[2].end}, {0, 3}};
    storage.move(part, home, given);
    storage.add(0, home);
  }
  Assembly assembly;
  const Fragment result = storage.fetch(0, box, 4, false, assembly);
  storage.finish(assembly);
  builder.write_output("y", result);
  Program& program = builder.program();
  program.outputs = {{"y", {kShape}}};
  assign_memory(program);
  schedule(program);
  return seal({std::move(program)}, budgets_for(backend, {}));
}

TEST(Storage, AHaloComesWithItsCornersFromEveryTier) {
  const Tensor x = random_tensor(kShape, 1);
  for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
    for (const Region& box : {Region{{0, 2}, {3, 9}, {4, 11}, {0, 3}}, Region{{1, 2}, {0, 5}, {9, 15}, {1, 3}}}) {
      DisguisedBackend backend(cpu_devices(9), {.shares_host_memory = tier == Tier::disk && box[0].begin == 0});
      const Tensor y = Session(backend, {}).run(fetching(box, tier, backend), {{"x", x}}).at("y");
      EXPECT_TRUE(y.cropped(box) == x.cropped(box)) << to_string(box);
    }
  }
}

TEST(Storage, OnlyTheHaloTravels) {
  const Region box{{0, 2}, {3, 9}, {4, 11}, {0, 3}};
  int64_t sent = 0;
  for (const DevicePlan& device : fetching(box, Tier::device, *cpu_devices(9)).devices) sent += device.sent_bytes;
  EXPECT_EQ(sent, (6 * 7 - 4 * 5) * 2 * 3 * 4);
}

TEST(Storage, BlocksLieOneAfterAnother) {
  const Region region{{2, 9}, {0, 10}};
  int64_t next = 0;
  for_each_block({{2, 5, 9}, {0, 3, 4, 10}}, region, region, [&](const Region& block, int64_t offset) {
    EXPECT_EQ(offset, next);
    next += element_count(block);
  });
  EXPECT_EQ(next, 70);
}

}  // namespace
}  // namespace ortrain::testing
