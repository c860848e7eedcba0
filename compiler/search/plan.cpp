#include "compiler/search/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "compiler/program/itinerary.h"
#include "compiler/program/loop.h"
#include "compiler/program/schedule.h"
#include "compiler/program/verify.h"
#include "compiler/search/budget.h"
#include "compiler/search/cost_model.h"
#include "compiler/search/estimate.h"
#include "compiler/split/distant_reads.h"
#include "compiler/split/strategy.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

struct Option {
  Candidate candidate;
  Estimate estimate;
  bool is_rebalanced = false;
  bool is_over_budget = false;

  // Options of one family need about the same memory, so its fastest stands for it when memory is short.
  std::pair<Strategy, int> family() const {
    return {candidate.strategy, candidate.grid.devices.size() == 1 ? -1 : int{is_rebalanced}};
  }
};

struct Trial {
  const Option* option = nullptr;
  Attempt attempt;
  bool fits = false;
  double seconds = 0;
};

// Ranks the candidates by their estimates, and compiles only those that it must.
class Planner {
 public:
  Planner(const Graph& graph, Backend& backend, const PlanOptions& options)
      : graph_(graph),
        fused_(fuse_for_planning(graph, backend)),
        finished_(finish_graph(fused_, {}, backend)),
        axes_(trace_axes(finished_)),
        backend_(backend),
        options_(options),
        budgets_(budgets_for(backend, options)) {
    for (const Candidate& candidate : candidates_for(options, graph, backend.devices())) {
      ranked_.push_back(estimated(candidate));
      if (std::optional<Option> other = rebalanced(ranked_.back())) ranked_.push_back(std::move(*other));
    }
    std::ranges::stable_sort(ranked_, {}, [](const Option& option) { return option.estimate.seconds; });
  }

  Plan plan() {
    std::optional<Trial> best = fastest_in_core();
    const Option* in_core = best ? best->option : nullptr;
    std::set<std::pair<Strategy, int>> tried;
    for (const Option& option : ranked_) {
      if (&option == in_core || (best && best->fits && option.estimate.seconds >= best->seconds)) break;
      // Saving memory costs about as much time in one way as in another, unless the shares were made to suit it.
      constexpr double kHopelesslySlower = 1.5;
      const bool is_hopeless = best && best->fits && !option.is_rebalanced &&
                               option.estimate.seconds > kHopelesslySlower * best->option->estimate.seconds;
      if (is_hopeless) continue;
      if (!tried.insert(option.family()).second) continue;
      Trial trial = judged(option, compiler(option).constrained(budgets_));
      if (!best || rank_of(trial) < rank_of(*best)) best = std::move(trial);
    }
    if (backend_.devices().size() > 1) best->attempt.notes.insert(best->attempt.notes.begin(), explain(*best));
    Plan plan = seal(std::move(best->attempt), budgets_);
    plan.strategy = best->option->candidate.strategy;
    add_boxes(best->option->candidate, plan);
    note_hardships(plan);
    return plan;
  }

  double fullness_at_full_speed() const {
    const auto fullness = [&](const Option& option) { return budgets_.fullness(option.estimate.bytes); };
    // Of options that are about as lean, the fastest is the one that would be chosen.
    const double least = fullness(*std::ranges::min_element(ranked_, {}, fullness));
    const Option& lean = *std::ranges::find_if(ranked_, [&](const Option& o) { return fullness(o) <= 1.03 * least; });
    const bool is_close = least > 0.25 && kLeastShareOfEstimate * least <= 1;
    return is_close ? budgets_.fullness(compiler(lean).unconstrained().program) : least;
  }

  double seconds() const { return compiler(ranked_[0]).constrained_seconds(budgets_); }
  double slowdown() const { return seconds() / ranked_[0].estimate.seconds; }

 private:
  Owners owners_for(const Candidate& candidate) const {
    const std::vector<double> shares =
        candidate.strategy == Strategy::layers ? candidate.grid.shares : std::vector<double>{};
    return choose_owners(graph_, backend_.devices(), options_, shares);
  }

  Compiler compiler(const Option& option) const {
    return {fused_, backend_, option.candidate.grid, owners_for(option.candidate)};
  }

  Option estimated(const Candidate& candidate) const {
    return {candidate, estimate(finished_, axes_, candidate.grid, owners_for(candidate), backend_)};
  }

  // Gives the devices with little memory smaller shares.
  std::optional<Option> rebalanced(const Option& option) const {
    constexpr double kMargin = 0.8;  // For weights, halos and workspaces, which do not shrink with a share.
    const double needed = std::accumulate(option.estimate.bytes.begin(), option.estimate.bytes.end(), 1.0);
    std::vector<double> limits;
    for (int device : option.candidate.grid.devices)
      limits.push_back(kMargin * (static_cast<double>(budgets_.devices[device]) + 1) / needed);
    if (budgets_.fullness(option.estimate.bytes) <= kMargin || std::ranges::min(limits) == std::ranges::max(limits))
      return std::nullopt;
    Candidate candidate = option.candidate;
    candidate.grid.shares = limited_shares(candidate.grid.shares, limits);
    Option result = estimated(candidate);
    result.is_rebalanced = true;
    return result;
  }

  std::optional<Trial> fastest_in_core() {
    std::set<std::pair<Strategy, int>> failed;
    for (Option& option : ranked_) {
      const double fullness = budgets_.fullness(option.estimate.bytes);
      if (kLeastShareOfEstimate * fullness <= 1 && !failed.contains(option.family())) {
        Attempt attempt = compiler(option).at_full_speed(budgets_);
        if (budgets_.admit(attempt.program)) return judged(option, std::move(attempt));
        failed.insert(option.family());
      }
      option.is_over_budget = true;
    }
    return std::nullopt;
  }

  Trial judged(const Option& option, Attempt attempt) const {
    schedule(attempt.program);
    const bool fits = budgets_.admit(attempt.program);
    const double seconds = predicted_seconds(attempt.program);
    return {&option, std::move(attempt), fits, seconds};
  }

  // Those that fit by their time, then the others by how far they are over. A refusal names one budget for all
  // devices, in which shares that were made for unequal ones would not come about.
  std::pair<bool, double> rank_of(const Trial& trial) const {
    if (trial.fits) return {false, trial.seconds};
    return {true, trial.option->is_rebalanced ? HUGE_VAL : budgets_.fullness(trial.attempt.program)};
  }

  std::string explain(const Trial& chosen) const {
    constexpr int kMostRivals = 3;
    const int rank = spatial_rank(graph_);
    const Candidate& candidate = chosen.option->candidate;
    const size_t idle = backend_.devices().size() - candidate.grid.devices.size();
    std::string line = "The work runs " + candidate.describe(rank);
    if (idle > 0) line += text(", leaving {} idle", idle);
    if (idle > 0 && options_.strategy == Strategy::data)
      return line + ": there are no more samples in a batch. --strategy auto also splits the images.";
    std::set<std::string> named{candidate.describe(rank)};
    std::string rivals;
    for (const Option& other : ranked_) {
      if (std::ssize(named) > kMostRivals || !named.insert(other.candidate.describe(rank)).second) continue;
      rivals += text(" {} {}{},", format_duration(other.estimate.seconds), other.candidate.describe(rank),
                     other.is_over_budget ? " (over the budget)" : "");
    }
    if (rivals.empty()) return line + ".";
    rivals.back() = '.';
    return text("{}: estimated {}{}, against{}", line, format_duration(chosen.option->estimate.seconds),
                chosen.option->is_over_budget ? " if it had the memory" : "", rivals);
  }

  void note_hardships(Plan& plan) const {
    double needed = 0;
    for (const NodeSpace& node : axes_.nodes) needed += node.op->flops(node.signature);
    double done = 0;
    for (const DevicePlan& device : plan.devices) done += device.flops;
    const bool repeats_much = has_tiles(plan) && done > 3 * needed;
    if (plan.fits && !repeats_much) return;
    if (const std::optional<std::string> layer = layer_with_distant_reads(finished_, axes_)) {
      plan.obstacle = text("'{}' reads from across the image, so a tile needs far more than its own part.", *layer);
      plan.notes.push_back(plan.obstacle);
    }
    if (!repeats_much) return;
    plan.notes.push_back(text(
        "Margins and repeated passes take {:.0f} times the arithmetic. A larger --memory or --disk would lower that.",
        done / needed));
  }

  void add_boxes(const Candidate& candidate, Plan& plan) const {
    const Mesh mesh = mesh_of(candidate.grid, finished_, axes_);
    const Counts extents = input_extents(graph_);
    const int rank = spatial_rank(graph_);
    plan.mesh.assign(candidate.grid.counts.begin() + kRows, candidate.grid.counts.begin() + kRows + rank);
    for (int i = 0; i < std::ssize(candidate.grid.devices); ++i) {
      DevicePlan& device = plan.devices[candidate.grid.devices[i]];
      const Cell cell = candidate.grid.cell_of(i);
      for (int direction = 0; direction <= rank; ++direction) {
        device.box.push_back(candidate.strategy == Strategy::layers
                                 ? Range{0, extents[direction]}
                                 : cut(mesh.edges[direction], cell[direction], extents[direction]));
      }
      if (!device.tile.empty()) device.tile.resize(rank + 1);
    }
  }

  const Graph& graph_;
  Graph fused_;
  Graph finished_;
  GraphAxes axes_;
  Backend& backend_;
  const PlanOptions& options_;
  Budgets budgets_;
  std::vector<Option> ranked_;  // The fastest first.
};

void count_tiles(const Tiles& tiles, DevicePlan& device) {
  for (size_t body = 0; body < tiles.bodies.size(); ++body) {
    const TileWork work = work_of(tiles.bodies[body]);
    device.flops += work.flops * static_cast<double>(tiles.tiles_of(body));
    device.moved_bytes += work.moved_bytes * tiles.tiles_of(body);
  }
  if (cell_count(tiles.counts()) <= device.tiles) return;
  device.tiles = cell_count(tiles.counts());
  device.tile.assign(tiles.shape.begin(), tiles.shape.end());
}

void count_traffic(const Program& program, const Instruction& instruction, std::vector<DevicePlan>& devices) {
  const int64_t bytes = transferred_bytes(instruction);
  if (const auto* copy = instruction.as<Copy>(); copy != nullptr && instruction.lane == Lane::copy) {
    devices[program.buffers[copy->source.buffer].device].sent_bytes += bytes;
  } else if (const auto* all_reduce = instruction.as<AllReduce>()) {
    const int64_t members = std::ssize(all_reduce->members());
    devices[instruction.device].sent_bytes += 2 * bytes * (members - 1) / members;
  } else if (instruction.as<Exchange>() != nullptr) {
    devices[instruction.device].sent_bytes += bytes;
  }
}

void count_moved_bytes(const Program& program, const Instruction& instruction, std::vector<DevicePlan>& devices) {
  if (const auto* launch = instruction.as<Launch>()) {
    devices[instruction.device].moved_bytes += launch->bytes_moved + launch->kernel->extra_bytes();
    return;
  }
  for_each_span(instruction, [&](const Span& span, Access access) {
    const Buffer& buffer = program.buffers[span.buffer];
    // An all-reduce reads and writes its tensors, and so does its ring with about twice as much that passes through.
    if (buffer.tier == Tier::device)
      devices[buffer.device].moved_bytes += span.bytes * (access == Access::update ? 6 : 1);
  });
}

void count_host_work(const Program& program, std::vector<DevicePlan>& devices) {
  const Itinerary itinerary = make_itinerary(program);
  const std::vector<HostCalls> calls = count_host_calls(program, itinerary);
  for (size_t device = 0; device < devices.size(); ++device) {
    devices[device].host_calls = calls[device].total();
    devices[device].host_bytes += kInputSlots * itinerary.inputs[device].slot_bytes;
  }
}

}  // namespace

Plan seal(Attempt attempt, const Budgets& budgets) {
  Program& program = attempt.program;
  verify(program);
  Plan plan{.fits = budgets.admit(program),
            .notes = std::move(attempt.notes),
            .predicted_seconds = predicted_seconds(program)};
  for (int device = 0; device < std::ssize(program.devices); ++device) {
    plan.devices.push_back({program.devices[device].name, budgets.devices[device], program.arena(device, Tier::device),
                            program.arena(device, Tier::host), program.arena(device, Tier::disk)});
  }
  for (const Instruction& instruction : program.instructions) {
    if (const auto* launch = instruction.as<Launch>()) plan.devices[instruction.device].flops += launch->flops;
    count_traffic(program, instruction, plan.devices);
    if (const auto* loop = instruction.as<Loop>()) {
      count_tiles(*loop->tiles, plan.devices[instruction.device]);
    } else {
      count_moved_bytes(program, instruction, plan.devices);
    }
  }
  count_host_work(program, plan.devices);
  for (const auto& [twin, lowered] : program.twins) {
    plan.devices[twin] = plan.devices[lowered];
    plan.devices[twin].name = program.devices[twin].name;
    plan.devices[twin].budget_bytes = budgets.devices[twin];
  }
  plan.program = std::make_shared<const Program>(std::move(program));
  return plan;
}

int64_t least_budget(const Plan& plan) {
  return std::ranges::max(plan.devices, {}, &DevicePlan::planned_bytes).planned_bytes;
}

bool has_tiles(const Plan& plan) { return std::ranges::max(plan.devices, {}, &DevicePlan::tiles).tiles > 1; }

Plan make_plan(const Graph& graph, Backend& backend, const PlanOptions& options) {
  return Planner(graph, backend, options).plan();
}

double fullness_at_full_speed(const Graph& graph, Backend& backend, const PlanOptions& options) {
  return Planner(graph, backend, options).fullness_at_full_speed();
}

double estimated_seconds(const Graph& graph, Backend& backend, const PlanOptions& options) {
  return Planner(graph, backend, options).seconds();
}

double estimated_slowdown(const Graph& graph, Backend& backend, const PlanOptions& options) {
  return Planner(graph, backend, options).slowdown();
}

double predicted_seconds_alone(const Graph& graph, Backend& backend) {
  const Graph fused = fuse_for_planning(graph, backend);
  Program program = Compiler(fused, backend, {.devices = {0}, .shares = {1}}, {}).unconstrained().program;
  schedule(program);
  return predicted_seconds(program);
}

void require_fit(const Plan& plan) {
  if (plan.fits) return;
  const DevicePlan& worst = *std::ranges::max_element(plan.devices, {}, [](const DevicePlan& device) {
    return static_cast<double>(device.planned_bytes) / static_cast<double>(device.budget_bytes + 1);
  });
  fail(
      "this does not fit in {} on {}, even in tiles and with what the disk can take. {}The least budget that would do "
      "is --memory {}MiB. Or use more devices, a larger --disk, a smaller batch or a smaller crop.",
      format_bytes(worst.budget_bytes), worst.name, plan.obstacle.empty() ? "" : plan.obstacle + " ",
      ceil_div(least_budget(plan), kMiB));
}

}  // namespace ortrain
