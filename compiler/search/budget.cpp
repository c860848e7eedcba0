#include "compiler/search/budget.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "compiler/graph/fuse.h"
#include "compiler/graph/merge_updates.h"
#include "compiler/graph/precision.h"
#include "compiler/graph/recompute.h"
#include "compiler/lower/halos.h"
#include "compiler/program/assign_memory.h"
#include "compiler/program/consolidate.h"
#include "compiler/program/loop.h"
#include "compiler/search/cost_model.h"
#include "compiler/search/estimate.h"
#include "compiler/search/fill_waits.h"
#include "compiler/search/out_of_core.h"
#include "compiler/split/strategy.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "runtime/words.h"

namespace ortrain {
namespace {

constexpr int kRecomputeRungs = 3;
// A sketch leaves out halos, kernels' workspaces and gaps. Where the program turns out too large, the next sketch is
// made for that much less.
constexpr int kMostSketches = 5;

void note_tiles(const Graph& graph, const Staging& staging, const Program& program, std::vector<std::string>& notes) {
  const Tiles* finest = nullptr;
  for (const Instruction& instruction : program.instructions) {
    const auto* loop = instruction.as<Loop>();
    if (loop != nullptr && (finest == nullptr || cell_count(loop->tiles->counts()) > cell_count(finest->counts())))
      finest = loop->tiles.get();
  }
  if (finest == nullptr) return;
  const int64_t passes = std::ranges::count_if(staging.passes, &Pass::is_tiled);
  const Shape sides(finest->shape.begin() + kRows, finest->shape.begin() + kRows + spatial_rank(graph));
  notes.push_back(text("To fit, the work runs in {}{} tiles{}{}, with exact margins.",
                       passes > 1 ? text("{} passes of up to ", passes) : "", cell_count(finest->counts()),
                       sides.empty() ? "" : " of " + to_string(sides),
                       program.devices.size() > 1 ? " on a device" : ""));
  for (Tier tier : {Tier::host, Tier::disk}) {
    int64_t bytes = 0;
    for (ValueId value = 0; value < std::ssize(graph.values); ++value)
      bytes += staging.tiers[value] == tier ? graph.bytes(value) : 0;
    if (bytes == 0) continue;
    notes.push_back(text("To fit, {} tensors ({}) wait {}.", std::ranges::count(staging.tiers, tier),
                         format_bytes(bytes), tier == Tier::host ? "in host memory" : "on disk"));
  }
}

// What loops' operands take of the host's memory. The rest of that tier is staging, which no limit can spare.
int64_t spilled_to_host(const Program& program, int device) {
  const int lowered = program.stand_in_for(device);
  int64_t end = 0;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.device == lowered && buffer.tier == Tier::host && buffer.role != BufferRole::communication)
      end = std::max(end, buffer.offset + buffer.bytes);
  }
  return end;
}

}  // namespace

struct Compiler::Placed {
  Graph graph;
  GraphAxes axes;
  Placement placement;
  std::vector<std::string> notes;
};

// The searches over the forms of the graph that are worth running in tiles.
class Compiler::Tiler {
 public:
  struct Choice {
    const Placed* placed = nullptr;
    Sketch sketch;
  };

  // `top` is the graph on the last rung of recomputation.
  Tiler(const Compiler& compiler, Placed top) {
    const auto add = [&](Placed placed, Storing storing) {
      const Placed& kept = forms_.emplace_back(std::move(placed));
      searches_.emplace_back(kept.graph, kept.axes, kept.placement, compiler.backend_.devices(), storing);
    };
    if (compiler.rungs().size() > 1) add(compiler.place({}), Storing::all_boundaries);
    add(std::move(top), Storing::all_boundaries);
    // An op that is made again with a margin would have to run once more for any sums that it had taken in.
    add(compiler.place({}, Finish::without_sums), Storing::fewer);
  }

  std::optional<Choice> fastest(const Budgets& budgets) const {
    std::optional<Choice> best;
    for (size_t i = 0; i < forms_.size(); ++i) {
      if (auto sketch = searches_[i].fastest(budgets, best ? best->sketch.seconds : HUGE_VAL))
        best = {&forms_[i], std::move(*sketch)};
    }
    return best;
  }

  Choice leanest(const Budgets& budgets) const {
    std::optional<Choice> best;
    for (size_t i = 0; i < forms_.size(); ++i) {
      std::optional<Sketch> sketch = searches_[i].leanest(budgets);
      // A form that is slower must be clearly smaller.
      if (sketch && (!best || std::ranges::max(sketch->bytes) < 0.8 * std::ranges::max(best->sketch.bytes)))
        best = {&forms_[i], std::move(*sketch)};
    }
    return std::move(*best);
  }

 private:
  std::deque<Placed> forms_;
  std::deque<OutOfCoreSearch> searches_;
};

Graph fuse_for_planning(const Graph& graph, const Backend& backend) {
  return fuse_formulas(recompute_cheap_values(fuse(graph, backend)));
}

Graph finish_graph(Graph graph, const Owners& owners, const Backend& backend, bool spares_memory) {
  graph = narrow_activations(fuse_sums(std::move(graph), backend, spares_memory), backend.options().precision);
  return merge_updates(spares_memory ? std::move(graph) : merge_casts(std::move(graph), owners), owners);
}

Compiler::Compiler(const Graph& fused, Backend& backend, Grid grid, Owners owners)
    : fused_(fused), backend_(backend), grid_(std::move(grid)), owners_(std::move(owners)) {}

std::vector<std::vector<ValueId>> Compiler::rungs() const {
  const std::vector<ValueId> all = recomputable_values(fused_);
  std::vector<std::vector<ValueId>> result{{}};
  for (int rung = 1; rung <= kRecomputeRungs; ++rung) {
    const int64_t count = std::ssize(all) * rung / kRecomputeRungs;
    if (count > std::ssize(result.back())) result.emplace_back(all.begin(), all.begin() + count);
  }
  return result;
}

Compiler::Placed Compiler::place(const std::vector<ValueId>& recomputed, Finish finish) const {
  Graph graph = recompute_values(fused_, recomputed);
  Placed placed{finish != Finish::without_sums
                    ? finish_graph(std::move(graph), owners_, backend_, finish == Finish::sparing_memory)
                    : merge_updates(narrow_activations(std::move(graph), backend_.options().precision), owners_)};
  placed.axes = trace_axes(placed.graph);
  placed.placement = partition(placed.graph, placed.axes, grid_, owners_);
  const std::vector<std::string> gathering = gathering_layers(placed.graph, placed.axes, grid_);
  if (!gathering.empty() && owners_.layers.empty()) {
    placed.notes.push_back(text("'{}'{} needs a split axis whole, so its input is gathered on each device.",
                                gathering[0],
                                gathering.size() > 1 ? text(" (like {} more layers)", gathering.size() - 1) : ""));
  }
  const Uses uses(fused_);
  std::vector<std::string> layers;
  for (ValueId value : recomputed) layers.push_back(fused_.nodes[uses.producer[value]].layer);
  if (!layers.empty())
    placed.notes.push_back(text("To fit, {} layers are recomputed: {}.", layers.size(), listing(layers, 12)));
  return placed;
}

Attempt Compiler::attempt(const Placed& placed, const Staging& staging, const LoweringOptions& options) const {
  const Twins twins = find_twins(placed.graph, placed.axes, grid_, placed.placement, staging.room, backend_);
  Attempt result{lower(placed.graph, placed.axes, placed.placement, staging, backend_, options, twins), placed.notes};
  share_buffers(result.program);
  const std::vector<int> runs_until = options.fills_waits ? fill_waits(result.program) : std::vector<int>();
  consolidate_all_reduces(result.program);
  assign_memory(result.program, runs_until);
  note_tiles(placed.graph, staging, result.program, result.notes);
  return result;
}

// Filling waits takes memory and calls of the host, so they must be a fair share of the time. The cores of CPU devices
// are not idle while they copy.
LoweringOptions Compiler::options_for(const Placed& placed) const {
  constexpr double kLeastWaiting = 0.1;
  // A piece of a weight gradient costs about four launches, which a short wait does not pay for.
  constexpr double kLaunchesInAWait = 8;
  constexpr double kWaitsInAFiller = 2;
  const DeviceInfo& device = backend_.devices()[grid_.devices[0]];
  if (device.shares_host_memory || grid_.devices.size() == 1 || !owners_.layers.empty()) return {};
  const Estimate about = estimate(placed.graph, placed.axes, grid_, owners_, backend_);
  if (about.waiting_seconds < kLeastWaiting * about.seconds) return {};
  const double wait = all_reduce_wire(backend_.devices(), grid_.devices).latency;
  const bool cuts = wait >= kLaunchesInAWait * device.launch_seconds;
  return {.fills_waits = true, .filler_flops = cuts ? kWaitsInAFiller * wait * device.flops_per_second : HUGE_VAL};
}

Attempt Compiler::unconstrained() const {
  const Placed placed = place({}, Finish::generous);
  return attempt(placed, in_core(placed.graph), {});
}

Attempt Compiler::at_full_speed(const Budgets& budgets) const {
  Placed placed = place({}, Finish::generous);
  const LoweringOptions options = options_for(placed);
  if (options.fills_waits) compute_halos_of_enlargements(placed.graph, placed.axes, placed.placement);
  Attempt result = attempt(placed, in_core(placed.graph), options);
  return !options.fills_waits || budgets.admit(result.program) ? std::move(result) : unconstrained();
}

Attempt Compiler::constrained(const Budgets& budgets) const {
  const std::vector<DeviceInfo>& devices = backend_.devices();
  const LoweringOptions frugal{false, frugal_workspace(static_cast<double>(std::ranges::min(budgets.devices)))};
  const auto is_hopeless = [&](const Placed& placed) {
    const Estimate about = estimate(placed.graph, placed.axes, grid_, owners_, backend_);
    return kLeastShareOfEstimate * budgets.fullness(about.bytes) > 1;
  };
  const std::vector<std::vector<ValueId>> ladder = rungs();
  Placed top = place(ladder.back());
  if (!is_hopeless(top)) {
    for (const std::vector<ValueId>& recomputed : ladder) {
      const Placed placed = place(recomputed);
      if (is_hopeless(placed)) continue;
      Attempt result = attempt(placed, in_core(placed.graph), frugal);
      if (budgets.admit(result.program)) return result;
    }
  }

  const Tiler tiler(*this, std::move(top));
  const auto compile = [&](const Tiler::Choice& choice) {
    return attempt(*choice.placed, choice.sketch.staging, {false, frugal_workspace(0)});
  };
  // Gives false if the program is within the limit.
  const auto lower_aim = [](int64_t& aim, int64_t taken, int64_t limit) {
    if (taken > limit) aim = std::max<int64_t>(0, aim - (taken - limit) - limit / 32);
    return taken > limit;
  };
  const auto lower_aims = [&](Budgets& aims, const Program& program) {
    const auto on_disk = [&](int device) { return program.arena(device, Tier::disk); };
    const auto on_host = [&](int device) { return spilled_to_host(program, device); };
    const bool over_disk = lower_aim(aims.disk_bytes, fullest_machine(devices, on_disk), budgets.disk_bytes);
    return lower_aim(aims.host_bytes, fullest_machine(devices, on_host), budgets.host_bytes) || over_disk;
  };
  Budgets aims = budgets;
  for (int round = 0; round < kMostSketches; ++round) {
    const std::optional<Tiler::Choice> choice = tiler.fastest(aims);
    if (!choice) break;
    Attempt result = compile(*choice);
    bool is_over = lower_aims(aims, result.program);
    for (int device = 0; device < std::ssize(devices); ++device)
      is_over |= lower_aim(aims.devices[device], result.program.arena(device, Tier::device), budgets.devices[device]);
    if (!is_over) return result;
  }
  for (aims = budgets;;) {
    Attempt result = compile(tiler.leanest(aims));
    if (!lower_aims(aims, result.program)) return result;
  }
}

double Compiler::constrained_seconds(const Budgets& budgets) const {
  Placed placed;
  for (const std::vector<ValueId>& recomputed : rungs()) {
    placed = place(recomputed);
    const Estimate about = estimate(placed.graph, placed.axes, grid_, owners_, backend_);
    if (budgets.fullness(about.bytes) <= 1) return about.seconds;
  }
  const std::optional<Tiler::Choice> choice = Tiler(*this, std::move(placed)).fastest(budgets);
  return choice ? choice->sketch.seconds : HUGE_VAL;
}

}  // namespace ortrain
