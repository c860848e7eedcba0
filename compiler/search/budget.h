// Finds the cheapest program that keeps within the devices' memory.
#pragma once

#include "compiler/lower/lower.h"
#include "compiler/search/plan.h"

namespace ortrain {

struct Budgets {
  std::vector<int64_t> devices;
  int64_t host_bytes = 0;

  bool admit(const Program& program) const;
  // The largest share of its budget that a device would take.
  double fullness(const Program& program) const;
};

// A program with its memory assigned, but not yet scheduled.
struct Attempt {
  Program program;
  std::vector<std::string> notes;
};

// Everything after fusion, for one way of sharing out the work.
class Compiler {
 public:
  Compiler(const Graph& fused, Backend& backend, Grid grid, Owners owners);

  // Keeps what the backward pass needs of expensive ops, and cuts nothing into pieces.
  Attempt unconstrained() const;

  // Goes down a ladder of ever leaner programs and takes the first that fits, or else the leanest: less workspace, then
  // convolutions recomputed, then stages in pieces, then values spilled. The ladder is the same for all budgets of the
  // same proportions, so a smaller budget never gives a higher peak.
  Attempt constrained(const Budgets& budgets) const;

 private:
  struct Placed;
  Placed place(const std::vector<ValueId>& recomputed) const;
  Attempt attempt(const Placed& placed, const Staging& staging, const LoweringOptions& options) const;

  const Graph& fused_;
  Backend& backend_;
  Grid grid_;
  Owners owners_;
};

// The passes that do not depend on devices or budgets, and those between recomputation and partitioning.
Graph fuse_for_planning(const Graph& graph, const Backend& backend);
Graph finish_graph(Graph graph, const Owners& owners, const Backend& backend);

// What kernels' workspaces should stay below when a program is to take about `peak` bytes.
int64_t frugal_workspace(double peak);

Budgets budgets_for(const Backend& backend, const PlanOptions& options);
// Verifies a scheduled program and sums it up.
Plan seal(Attempt attempt, const Budgets& budgets);

}  // namespace ortrain
