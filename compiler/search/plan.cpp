#include "compiler/search/plan.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "compiler/graph/fuse.h"
#include "compiler/graph/recompute.h"
#include "compiler/program/itinerary.h"
#include "compiler/program/schedule.h"
#include "compiler/program/verify.h"
#include "compiler/search/budget.h"
#include "compiler/search/cost_model.h"
#include "compiler/split/strategy.h"
#include "compiler/split/tiles.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

struct Trial {
  Candidate candidate;
  Attempt attempt;
  bool fits = false;
  double seconds = 0;
};

class Planner {
 public:
  Planner(const Graph& graph, Backend& backend, const PlanOptions& options)
      : graph_(graph),
        fused_(fuse_for_planning(graph, backend)),
        backend_(backend),
        options_(options),
        budgets_(budgets_for(backend, options)) {}

  // The fastest first.
  std::vector<Trial> unconstrained_trials() const {
    std::vector<Trial> trials;
    for (const Candidate& candidate : candidates_for(options_.strategy, graph_, backend_.devices())) {
      trials.push_back(judged(candidate, compiler(candidate).unconstrained()));
      if (!trials.back().fits) rebalance(trials.back());
    }
    std::ranges::stable_sort(trials, {}, &Trial::seconds);
    return trials;
  }

  Plan plan() const {
    std::vector<Trial> trials = unconstrained_trials();
    const bool any_fits = std::ranges::any_of(trials, &Trial::fits);
    const std::optional<Plan> tiled =
        any_fits || !options_.pins.empty() ? std::nullopt : Tiling::plan(fused_, backend_, budgets_);
    // Streaming is worth a try where tiles repeat much work, unless it would put a vast image on the disk.
    constexpr double kMostSpilled = 64;
    if (tiled && tiled->fits &&
        (tiled->predicted_seconds < 2 * trials[0].seconds ||
         budgets_.fullness(trials[0].attempt.program) > kMostSpilled)) {
      return *tiled;
    }
    // Saving memory costs time, so a candidate that is already slower than one that fits need not be tried.
    const Trial* best = nullptr;
    for (Trial& trial : trials) {
      if (best != nullptr && best->fits && best->seconds <= trial.seconds) break;
      if (!trial.fits) trial = judged(trial.candidate, compiler(trial.candidate).constrained(budgets_));
      if (best == nullptr || rank_of(trial) < rank_of(*best)) best = &trial;
    }
    Trial& chosen = trials[best - trials.data()];
    if (tiled && std::pair(!tiled->fits, tiled->fits ? tiled->predicted_seconds : budgets_.fullness(*tiled->program)) <
                     rank_of(chosen)) {
      return *tiled;
    }
    if (backend_.devices().size() > 1)
      chosen.attempt.notes.insert(chosen.attempt.notes.begin(), explain(chosen, trials));
    Plan plan = seal(std::move(chosen.attempt), budgets_);
    plan.strategy = chosen.candidate.strategy;
    return plan;
  }

 private:
  Compiler compiler(const Candidate& candidate) const {
    const std::vector<double> shares =
        candidate.strategy == Strategy::layers ? candidate.grid.shares : std::vector<double>{};
    return {fused_, backend_, candidate.grid, choose_owners(graph_, backend_.devices(), options_, shares)};
  }

  Trial judged(const Candidate& candidate, Attempt attempt) const {
    schedule(attempt.program);
    const bool fits = budgets_.admit(attempt.program);
    const double seconds = predicted_seconds(attempt.program);
    return {candidate, std::move(attempt), fits, seconds};
  }

  // Gives the devices with little memory smaller shares.
  void rebalance(Trial& trial) const {
    constexpr double kMargin = 0.85;  // For weights and halos, which do not shrink with a share.
    double needed = 0;
    for (int device : trial.candidate.grid.devices)
      needed += static_cast<double>(trial.attempt.program.arena(device, Tier::device));
    std::vector<double> limits;
    for (int device : trial.candidate.grid.devices)
      limits.push_back(kMargin * static_cast<double>(budgets_.devices[device] + 1) / needed);
    if (std::ranges::min(limits) == std::ranges::max(limits)) return;
    Candidate candidate = trial.candidate;
    candidate.grid.shares = limited_shares(candidate.grid.shares, limits);
    trial = judged(candidate, compiler(candidate).unconstrained());
  }

  // Those that fit by their time, then the others by how far they are over.
  std::pair<bool, double> rank_of(const Trial& trial) const {
    return {!trial.fits, trial.fits ? trial.seconds : budgets_.fullness(trial.attempt.program)};
  }

  std::string explain(const Trial& chosen, const std::vector<Trial>& trials) const {
    const size_t idle = backend_.devices().size() - chosen.candidate.grid.devices.size();
    std::string line = "The work runs " + chosen.candidate.describe();
    if (idle > 0) line += text(", leaving {} idle", idle);
    if (trials.size() == 1)
      return line + (idle > 0 ? ": there are no more samples in a batch. --strategy auto also splits rows." : ".");
    line += text(": predicted {}, against", format_duration(chosen.seconds));
    for (const Trial& other : trials) {
      if (&other == &chosen) continue;
      line += text(" {} {}{},", format_duration(other.seconds), other.candidate.describe(),
                   other.fits ? "" : " (over the budget)");
    }
    line.back() = '.';
    return line;
  }

  const Graph& graph_;
  Graph fused_;
  Backend& backend_;
  const PlanOptions& options_;
  Budgets budgets_;
};

void count_traffic(const Program& program, const Instruction& instruction, std::vector<DevicePlan>& devices) {
  const int64_t bytes = transferred_bytes(instruction);
  if (const auto* copy = instruction.as<Copy>(); copy != nullptr && instruction.lane == Lane::copy) {
    devices[program.buffers[copy->source.buffer].device].sent_bytes += bytes;
  } else if (const auto* all_reduce = instruction.as<AllReduce>()) {
    const int64_t members = std::ssize(all_reduce->devices);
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

Graph fuse_for_planning(const Graph& graph, const Backend& backend) {
  return fuse_formulas(recompute_cheap_values(fuse(graph, backend)));
}

Budgets budgets_for(const Backend& backend, const PlanOptions& options) {
  const std::vector<DeviceInfo>& devices = backend.devices();
  // Under a launcher the figures are for each process's own devices.
  const size_t own = std::ranges::count(devices, 0, &DeviceInfo::rank);
  const size_t given = options.memory.size();
  if (given > 1 && given != devices.size() && given != own) {
    fail("--memory has {} sizes for {} devices. Give one for all, or one for each.", given, devices.size());
  }
  Budgets budgets{.host_bytes = options.host_memory.value_or(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2)};
  for (size_t device = 0; device < devices.size(); ++device) {
    budgets.devices.push_back(given == 0 ? devices[device].memory_bytes / 10 * 9 : options.memory[device % given]);
  }
  return budgets;
}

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
    count_moved_bytes(program, instruction, plan.devices);
  }
  count_host_work(program, plan.devices);
  plan.program = std::make_shared<const Program>(std::move(program));
  return plan;
}

Plan make_plan(const Graph& graph, Backend& backend, const PlanOptions& options) {
  return Planner(graph, backend, options).plan();
}

bool fits_at_full_speed(const Graph& graph, Backend& backend, const PlanOptions& options) {
  return std::ranges::any_of(Planner(graph, backend, options).unconstrained_trials(), &Trial::fits);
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
      "this does not fit in {} on {}, even when recomputed, streamed and spilled. The least budget that would do is "
      "--memory {}MiB. Or use more devices, a smaller batch or a smaller crop.",
      format_bytes(worst.budget_bytes), worst.name, ceil_div(worst.planned_bytes, kMiB));
}

}  // namespace ortrain
