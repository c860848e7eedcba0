#include "compiler/search/budget.h"

#include <algorithm>
#include <bit>

#include "compiler/graph/fuse.h"
#include "compiler/graph/merge_updates.h"
#include "compiler/graph/precision.h"
#include "compiler/graph/recompute.h"
#include "compiler/program/assign_memory.h"
#include "compiler/search/streaming.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

// Each rung of the streamed ladder is estimated to take at most this share of the one before.
constexpr double kRung = 0.93;
// An estimate leaves out workspaces and gaps, so a program is never this much smaller than its estimate.
constexpr double kLeastShareOfEstimate = 0.9;
constexpr int kRecomputeRungs = 3;

// Makes one kernel for all pieces of one size. Programs built with it have the right sizes, but must not run.
// Asking a library for a convolution takes milliseconds, and the ladder would ask for thousands.
KernelMaker sketching_kernels(Backend& backend) {
  using Key = std::tuple<int, OpPtr, int64_t, std::vector<Shape>>;
  return [&backend, made = std::make_shared<std::map<Key, std::shared_ptr<const Kernel>>>()](
             int device, const KernelRequest& request) {
    if (request.op->is_cheap()) return backend.make_kernel(device, request);
    Key key{device, request.op, request.workspace_limit, {}};
    for (const Operand& operand : request.inputs) std::get<3>(key).push_back(operand.shape());
    std::get<3>(key).push_back(request.outputs[0].shape());
    std::shared_ptr<const Kernel>& kernel = (*made)[key];
    return kernel ? kernel : kernel = backend.make_kernel(device, request);
  };
}

double weighted_peak(const Program& program, const std::vector<double>& weights) {
  double peak = 0;
  for (int device = 0; device < std::ssize(weights); ++device) {
    peak = std::max(peak, static_cast<double>(program.arena(device, Tier::device)) * weights[device]);
  }
  return peak;
}

void note_streaming(const Graph& graph, const Staging& staging, std::vector<std::string>& notes) {
  const auto streamed = std::ranges::count_if(staging.stages, [](const Stage& stage) { return stage.pieces > 1; });
  if (streamed > 0) {
    notes.push_back(text("To fit, {} stages run in pieces, up to {} each.", streamed,
                         std::ranges::max(staging.stages, {}, &Stage::pieces).pieces));
  }
  for (Tier tier : {Tier::host, Tier::disk}) {
    int64_t bytes = 0;
    int count = 0;
    for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
      if (staging.tiers[value] != tier || graph.values[value].kind != ValueKind::computed) continue;
      bytes += graph.bytes(value);
      ++count;
    }
    if (count > 0) {
      notes.push_back(text("To fit, {} tensors ({}) wait {}.", count, format_bytes(bytes),
                           tier == Tier::host ? "in host memory" : "on disk"));
    }
  }
}

}  // namespace

struct Compiler::Placed {
  Graph graph;
  GraphAxes axes;
  Placement placement;
  std::vector<std::string> notes;
};

bool Budgets::admit(const Program& program) const {
  for (int device = 0; device < std::ssize(devices); ++device) {
    if (program.arena(device, Tier::device) > devices[device]) return false;
  }
  return true;
}

double Budgets::fullness(const Program& program) const {
  double most = 0;
  for (int device = 0; device < std::ssize(devices); ++device) {
    most = std::max(
        most, static_cast<double>(program.arena(device, Tier::device)) / static_cast<double>(devices[device] + 1));
  }
  return most;
}

Graph finish_graph(Graph graph, const Owners& owners, const Backend& backend) {
  graph = fuse_sums(std::move(graph), backend);
  return merge_updates(narrow_activations(std::move(graph), backend.options().precision), owners);
}

Compiler::Compiler(const Graph& fused, Backend& backend, Grid grid, Owners owners)
    : fused_(fused), backend_(backend), grid_(std::move(grid)), owners_(std::move(owners)) {}

Compiler::Placed Compiler::place(const std::vector<ValueId>& recomputed) const {
  Placed placed{finish_graph(recompute_values(fused_, recomputed), owners_, backend_)};
  placed.axes = trace_axes(placed.graph);
  placed.placement = partition(placed.graph, placed.axes, grid_, owners_);
  const std::vector<std::string> gathering = gathering_layers(placed.graph, placed.axes, grid_);
  if (!gathering.empty() && owners_.layers.empty()) {
    placed.notes.push_back(text("'{}'{} needs a split axis whole, so its input is gathered on each device.",
                                gathering[0],
                                gathering.size() > 1 ? text(" (like {} more layers)", gathering.size() - 1) : ""));
  }
  const Uses uses(fused_);
  std::string layers;
  for (ValueId value : recomputed) layers += (layers.empty() ? "" : ", ") + fused_.nodes[uses.producer[value]].layer;
  if (!layers.empty()) placed.notes.push_back(text("To fit, {} layers are recomputed: {}.", recomputed.size(), layers));
  return placed;
}

Attempt Compiler::attempt(const Placed& placed, const Staging& staging, const LoweringOptions& options) const {
  Attempt result{lower(placed.graph, placed.axes, placed.placement, staging, backend_, options), placed.notes};
  share_buffers(result.program);
  assign_memory(result.program);
  note_streaming(placed.graph, staging, result.notes);
  return result;
}

Attempt Compiler::unconstrained() const {
  const Placed placed = place({});
  return attempt(placed, one_node_a_stage(placed.graph), {});
}

Attempt Compiler::constrained(const Budgets& budgets) const {
  const auto largest = static_cast<double>(std::ranges::max(budgets.devices));
  std::vector<double> weights;
  for (int64_t budget : budgets.devices) weights.push_back(largest / static_cast<double>(std::max<int64_t>(budget, 1)));
  Attempt leanest = unconstrained();
  const auto fits = [&](Attempt next) {
    const bool admitted = budgets.admit(next.program);
    if (admitted || weighted_peak(next.program, weights) < weighted_peak(leanest.program, weights))
      leanest = std::move(next);
    return admitted;
  };
  if (budgets.admit(leanest.program)) return leanest;

  const std::vector<ValueId> recomputable = recomputable_values(fused_);
  const LoweringOptions frugal{false, frugal_workspace(weighted_peak(leanest.program, weights))};
  Placed placed;
  for (int rung = 0; rung <= (recomputable.empty() ? 0 : kRecomputeRungs); ++rung) {
    placed = place({recomputable.begin(), recomputable.begin() + std::ssize(recomputable) * rung / kRecomputeRungs});
    if (fits(attempt(placed, one_node_a_stage(placed.graph), frugal))) return leanest;
  }

  StreamingSearch search(placed.graph, placed.axes, placed.placement, backend_.devices(), weights, budgets.host_bytes);
  const KernelMaker sketching = sketching_kernels(backend_);
  std::optional<std::pair<Staging, int64_t>> leanest_sketch;
  double least = weighted_peak(leanest.program, weights);
  double rung = search.peak();
  for (bool more = true; more;) {
    for (const double goal = kRung * rung; more && search.peak() >= goal;) more = search.relieve();
    rung = search.peak();
    if (more && rung * kLeastShareOfEstimate > largest) continue;
    const int64_t limit = frugal_workspace(rung);
    const Program sketch = attempt(placed, search.staging(), {false, limit, sketching}).program;
    if (budgets.admit(sketch) && fits(attempt(placed, search.staging(), {false, limit}))) return leanest;
    if (const double peak = weighted_peak(sketch, weights); peak < least) {
      least = peak;
      leanest_sketch = {search.staging(), limit};
    }
  }
  if (leanest_sketch) fits(attempt(placed, leanest_sketch->first, {false, leanest_sketch->second}));
  return leanest;
}

int64_t frugal_workspace(double peak) {
  return static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(kMiB, static_cast<uint64_t>(peak / 6))));
}

}  // namespace ortrain
