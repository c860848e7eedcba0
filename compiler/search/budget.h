// Finds the cheapest program that keeps within the devices' memory.
#pragma once

#include "compiler/lower/lower.h"
#include "compiler/search/limits.h"
#include "compiler/search/plan.h"

namespace ortrain {

// A program with its memory assigned, but not yet scheduled.
struct Attempt {
  Program program;
  std::vector<std::string> notes;
};

// Everything after fusion, for one way of sharing out the work.
class Compiler {
 public:
  Compiler(const Graph& fused, Backend& backend, Grid grid, Owners owners);

  // Keeps what the backward pass needs of expensive ops, and cuts nothing into tiles.
  Attempt unconstrained() const;
  // The same with its waits filled, where that pays and the budgets have room for it.
  Attempt at_full_speed(const Budgets& budgets) const;

  // For a graph that does not fit so. Takes the first of these that does: less workspace, convolutions recomputed, and
  // the fastest passes in tiles. Failing that it gives the leanest program, which does not depend on the devices'
  // budgets, so a budget of its size will do.
  Attempt constrained(const Budgets& budgets) const;
  // The estimated time of that program, with nothing lowered; infinite if none fits.
  double constrained_seconds(const Budgets& budgets) const;

 private:
  struct Placed;
  class Tiler;
  // The ladder of recomputation, from nothing to all that can be.
  std::vector<std::vector<ValueId>> rungs() const;
  // How much of finish_graph() a graph gets.
  enum class Finish { generous, sparing_memory, without_sums };
  Placed place(const std::vector<ValueId>& recomputed, Finish finish = Finish::sparing_memory) const;
  LoweringOptions options_for(const Placed& placed) const;
  Attempt attempt(const Placed& placed, const Staging& staging, const LoweringOptions& options) const;

  const Graph& fused_;
  Backend& backend_;
  Grid grid_;
  Owners owners_;
};

// A program in core is never smaller than this share of its estimate, so there is no need to compile it to find out.
inline constexpr double kLeastShareOfEstimate = 0.6;

// The passes that do not depend on devices or budgets, and those between recomputation and partitioning.
Graph fuse_for_planning(const Graph& graph, const Backend& backend);
Graph finish_graph(Graph graph, const Owners& owners, const Backend& backend, bool spares_memory = false);

// Verifies a scheduled program and sums it up.
Plan seal(Attempt attempt, const Budgets& budgets);

// For all devices alike, of a plan that does not fit.
int64_t least_budget(const Plan& plan);
bool has_tiles(const Plan& plan);

// Of a run within the budgets, with no kernel made; infinite if it does not fit.
double estimated_seconds(const Graph& graph, Backend& backend, const PlanOptions& options);

}  // namespace ortrain
