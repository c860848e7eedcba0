#include "compiler/lower/lower.h"

#include <algorithm>
#include <bit>

#include "compiler/lower/loop_lowering.h"
#include "compiler/lower/node_lowering.h"
#include "compiler/program/input_fills.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

// Outputs up to this size reach every process.
constexpr int64_t kSmallOutputBytes = 64 * kKiB;

void add_variables(const LoweringContext& context, const Uses& uses) {
  const Graph& graph = context.graph;
  std::vector<bool> is_assigned(graph.values.size());
  for (const Assignment& assignment : graph.assignments) is_assigned[assignment.variable] = true;
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    const Value& value = graph.values[id];
    const std::vector<int>& readers = uses.consumers[id];
    if (value.kind != ValueKind::variable || graph.bytes(id) == 0 ||
        (readers.empty() && !is_assigned[id] && !uses.escapes[id])) {
      continue;
    }
    const bool is_state = readers.empty() || graph.nodes[readers[0]].phase == Phase::update;
    const Operand operand = context.storage.operand(id, whole(value.type.shape));
    VariableSlot slot{value.name, value.group, value.type};
    context.builder.layer = value.name;
    for (int device : context.placement.homes[id]) {
      const Fragment fragment = context.builder.allocate_persistent(
          operand, device, is_state ? BufferRole::optimizer_state : BufferRole::weights);
      context.storage.add(id, fragment);
      slot.buffers.push_back(fragment.span.buffer);
    }
    context.builder.program().variables.push_back(std::move(slot));
  }
}

// Hands what the devices have computed of an output to one process, each element once.
void deliver(const LoweringContext& context, const Output& output, int rank, int64_t most_bytes) {
  ProgramBuilder& builder = context.builder;
  const std::vector<DeviceInfo>& devices = builder.program().devices;
  const int first_device = static_cast<int>(std::ranges::find(devices, rank, &DeviceInfo::rank) - devices.begin());
  if (builder.program().twins.contains(first_device)) return;
  std::vector<std::pair<int, Region>> held;
  if (context.graph.values[output.value].kind != ValueKind::computed) {
    held.emplace_back(first_device, whole(context.graph.shape(output.value)));
  } else {
    std::vector<Fragment> own_first = context.storage.fragments(output.value);
    std::ranges::stable_sort(own_first, {}, [&](const Fragment& fragment) {
      return std::pair(devices[builder.device_of(fragment)].rank != rank, builder.device_of(fragment));
    });
    for (const Fragment& fragment : own_first) {
      const int device = builder.device_of(fragment);
      held.emplace_back(devices[device].rank == rank ? device : first_device, fragment.region());
    }
  }
  for (size_t i = 0; i < held.size(); ++i) {
    std::vector<Region> fresh{held[i].second};
    for (size_t earlier = 0; earlier < i; ++earlier) {
      std::vector<Region> rest;
      for (const Region& box : fresh) std::ranges::move(subtract(box, held[earlier].second), std::back_inserter(rest));
      fresh = std::move(rest);
    }
    for (const Region& box : fresh) {
      for (const Region& slab : slabs_of(box, most_bytes / size_of(context.graph.dtype(output.value)))) {
        if (is_empty(slab)) continue;
        Assembly assembly;
        const Fragment fragment = context.storage.fetch(output.value, slab, held[i].first, false, assembly);
        context.storage.finish(assembly);
        builder.write_output(output.name, fragment);
      }
    }
  }
}

void deliver(const LoweringContext& context, const Output& output) {
  const bool is_small = context.graph.bytes(output.value) <= kSmallOutputBytes;
  const int last_rank = is_small ? context.builder.program().devices.back().rank : 0;
  context.builder.layer = output.name;
  for (int rank = 0; rank <= last_rank; ++rank) deliver(context, output, rank, slab_bytes(context.staging));
}

void assign_variables(const LoweringContext& context) {
  const Graph& graph = context.graph;
  ProgramBuilder& builder = context.builder;
  for (const auto [variable, value] : graph.assignments) {
    builder.layer = graph.values[variable].name;
    check(graph.values[variable].type == graph.values[value].type, "'{}' is assigned another type", builder.layer);
    if (graph.bytes(variable) == 0) continue;
    // A variable's own fragments come before any copies of it.
    for (size_t i = 0; i < context.placement.homes[variable].size(); ++i) {
      const Fragment home = context.storage.fragments(variable)[i];
      Assembly assembly;
      const Fragment result = context.storage.fetch(value, home.region(), builder.device_of(home), false, assembly);
      context.storage.finish(assembly);
      if (result.span != home.span) builder.copy(home, result);
    }
  }
}

std::vector<bool> unchanging_values(const Graph& graph) {
  std::vector<bool> unchanging;
  for (const Value& value : graph.values) {
    unchanging.push_back(value.kind == ValueKind::variable || value.kind == ValueKind::constant);
  }
  for (const Assignment& assignment : graph.assignments) unchanging[assignment.variable] = false;
  return unchanging;
}

}  // namespace

int64_t frugal_workspace(double peak) {
  return static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(kMiB, static_cast<uint64_t>(peak / 6))));
}

Program lower(const Graph& graph, const GraphAxes& axes, const Placement& of_all, const Staging& staging,
              Backend& backend, const LoweringOptions& options, const Twins& twins) {
  const Uses uses(graph);
  const Placement placement = without_twins(of_all, twins);
  ProgramBuilder builder(backend, options.workspace_limit);
  builder.program().twins = twins;
  Storage storage(graph, builder, options.generous);
  const LoweringContext context{graph,   uses,   axes, placement, staging, options, unchanging_values(graph),
                                builder, storage};
  add_variables(context, uses);
  for (const Value& value : graph.values) {
    if (value.kind == ValueKind::input) builder.program().inputs.push_back({value.name, value.type});
  }
  for (const Output& output : graph.outputs) {
    builder.program().outputs.push_back({output.name, graph.values[output.value].type});
    if (uses.producer[output.value] < 0) deliver(context, output);
  }
  const Reaches reaches = reaches_of(graph, axes, placement, staging);
  for (const Pass& pass : staging.passes) {
    pass.is_tiled() ? lower_loops(context, pass, reaches) : lower_node(context, pass.nodes[0]);
    const std::vector<ValueId>& results = pass.is_tiled() ? pass.results : graph.nodes[pass.nodes[0]].outputs;
    // What a loop has handed over itself has no fragments.
    for (const Output& output : graph.outputs) {
      if (std::ranges::count(results, output.value) > 0) deliver(context, output);
    }
  }
  assign_variables(context);
  return std::move(builder.program());
}

}  // namespace ortrain
