// Emits the pieces of one stage on all of its devices.
#pragma once

#include "compiler/lower/lower.h"
#include "compiler/lower/storage.h"

namespace ortrain {

// What every stage of a program is lowered with.
struct LoweringContext {
  const Graph& graph;
  const GraphAxes& axes;
  const Placement& placement;
  const Staging& staging;
  std::vector<bool> stored;
  std::vector<bool> unchanging;  // By value.
  ProgramBuilder& builder;
  Storage& storage;
};

void lower_stage(const LoweringContext& context, const Stage& stage);

}  // namespace ortrain
