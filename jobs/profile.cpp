#include "jobs/profile.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "compiler/graph/fuse.h"
#include "compiler/search/budget.h"
#include "compiler/search/cost_model.h"
#include "jobs/largest.h"
#include "runtime/error.h"
#include "runtime/host.h"
#include "runtime/process_memory.h"
#include "runtime/random.h"
#include "runtime/units.h"
#include "runtime/words.h"
#include "training/report/measures.h"

namespace ortrain {
namespace {

BatchShape shape_for(Engine& engine, const ProfileOptions& options) {
  const Model& model = engine.model();
  const Port& input = model.inputs().front();
  if (options.batch < 1) fail("--batch must be at least 1.");
  if (!options.size.empty() && std::ssize(options.size) != input.spatial_rank()) {
    fail("--size {} has {} axes, but the model's input has {}.", to_string(options.size), options.size.size(),
         input.spatial_rank());
  }
  const Shape size = options.size.empty() && input.is_image() ? spatial_extent(input.example) : options.size;
  std::optional<Frame> frame;
  if (options.work == Work::infer && input.is_image()) {
    frame = engine.geometry().covering_frame(size).value_or(engine.geometry().window());
  } else {
    frame = frame_to_train_in(engine.geometry(), size);
  }
  BatchShape shape{.inputs = model.input_shapes(options.batch, shape_of(frame->input))};
  const BoundModel bound = model.bind(shape.inputs);
  shape.target = bound.graph.shape(bound.outputs.front().value);
  shape.has_counted = engine.geometry().maps_images() && frame->kept != whole(frame->output);
  return shape;
}

// What this process holds after loading and planning, less the weights, which move to the devices, and what a run adds.
// With `all_ranks`, that of all the processes of the fullest machine.
int64_t predict_host_bytes(const Plan& plan, Engine& engine, bool all_ranks) {
  constexpr int64_t kCodeAndStacks = 5 * kMiB;
  int64_t base = resident_bytes() + kCodeAndStacks;
  const std::vector<std::string> names = engine.model().variable_names();
  const std::set<std::string> weights(names.begin(), names.end());
  for (const VariableSlot& slot : plan.program->variables) base -= weights.contains(slot.name) ? slot.type.bytes() : 0;
  const std::vector<DeviceInfo>& devices = engine.backend().devices();
  const int64_t bytes = fullest_machine(devices, [&](int i) -> int64_t {
    if (!all_ranks && devices[i].rank != engine.backend().rank()) return 0;
    const bool opens_process = i == 0 || !share_a_process(devices[i], devices[i - 1]);
    return (opens_process ? base : 0) + plan.devices[i].host_bytes +
           (devices[i].shares_host_memory ? plan.devices[i].planned_bytes : 0);
  });
  return std::max(bytes, peak_resident_bytes());
}

MachineUse machine_use(const Plan& plan, Engine& engine, const PlanOptions& asked) {
  const std::vector<DeviceInfo>& devices = engine.backend().devices();
  const PlanOptions& limits = engine.execution().plan;
  MachineUse use{predict_host_bytes(plan, engine, true), inspect_host().memory_bytes,
                 fullest_machine(devices, [&](int device) { return plan.devices[device].disk_bytes; }), *limits.disk};
  if (!devices[0].is_only_described) return use;
  // By default tensors may take half of a host, so one that is named is taken to be twice their share.
  if (asked.host_memory) use.memory_limit = std::max(use.memory_limit, 2 * std::min(*asked.host_memory, INT64_MAX / 2));
  const int machines = devices.back().machine + 1;
  use.assumed = text(
      "These GPUs are not here. {} taken to have {} of memory, of which tensors may wait in {}{}, and {} of disk{}.",
      machines > 1 ? text("Each of their {} machines is", machines) : "Their machine is",
      format_bytes(use.memory_limit), format_bytes(*limits.host_memory),
      asked.host_memory ? "" : " (as here; say otherwise with --host-memory)", format_bytes(use.disk_limit),
      asked.disk ? "" : " (as here; say otherwise with --disk)");
  if (devices[0].name.starts_with("v100")) use.assumed += " A V100 is for planning only: ortrain does not run on it.";
  return use;
}

std::string question_of(Engine& engine, const ProfileOptions& options) {
  constexpr std::array kVerbs{"Train on", "Infer on", "Optimise"};
  const std::vector<DeviceInfo>& devices = engine.backend().devices();
  std::vector<std::string> kinds;
  for (auto first = devices.begin(); first != devices.end();) {
    const auto last = std::find_if(first, devices.end(), [&](const DeviceInfo& d) { return d.model != first->model; });
    kinds.push_back(last - first > 1 ? text("{} x {}", last - first, first->model) : first->model);
    first = last;
  }
  const Port& input = engine.model().inputs().front();
  const Shape size = options.size.empty() && input.is_image() ? spatial_extent(input.example) : options.size;
  return text("{} a batch of {}{} in {} with {}", kVerbs[static_cast<int>(options.work)], options.batch,
              size.empty() ? "" : " at " + to_string(size), name_of(engine.backend().options().precision),
              listing(kinds));
}

// Estimates the same step in the narrowest type that all the devices have. Nothing unless that is clearly better.
std::optional<std::string> faster_precision(Engine& engine, const Graph& graph, const Plan& plan) {
  const Precision present = engine.backend().options().precision;
  if (present == Precision::bf16 || present == Precision::fp16 || !engine.is_alone()) return std::nullopt;
  for (const Precision precision : {Precision::bf16, Precision::fp16}) {
    const auto has_it = [&](const DeviceInfo& device) { return std::ranges::count(device.precisions, precision) > 0; };
    if (!std::ranges::all_of(engine.backend().devices(), has_it)) continue;
    ExecutionOptions execution = engine.execution();
    execution.precision = precision;
    execution.autotune = false;
    Observer deaf;
    const double now = estimated_seconds(graph, engine.backend(), execution.plan);
    double seconds = estimated_seconds(graph, *open_backend(execution, deaf), execution.plan);
    // What the estimates leave out, they leave out of both.
    if (plan.fits && std::isfinite(now)) seconds *= plan.predicted_seconds / now;
    if (!std::isfinite(seconds) || (plan.fits && seconds > 0.85 * plan.predicted_seconds)) return std::nullopt;
    return text("With --precision {} {}a step would take about {}.", name_of(precision),
                plan.fits ? "" : "it should fit, and ", format_duration(seconds));
  }
  return std::nullopt;
}

// A short stretch of random numbers, over and over: drawing every element could take longer than a GPU's step.
RunInputs random_inputs(const Graph& graph) {
  constexpr int64_t kPeriod = 65521;
  const auto draws = std::make_shared<std::vector<float>>();
  for (int64_t i = 0; i < kPeriod; ++i) draws->push_back(uniform(0, i));
  RunInputs inputs{.tensors = OptimizerControls{}.inputs()};
  inputs.tensors[kDropoutKey] = Tensor({}, DType::i64);
  for (const Value& value : graph.values) {
    if (value.kind != ValueKind::input || inputs.tensors.contains(value.name)) continue;
    inputs.rasters[value.name] = data::Raster(value.type.shape, [draws](const Region& region, float* elements) {
      for (int64_t done = 0, count = element_count(region); done < count; done += kPeriod) {
        std::copy_n(draws->begin(), std::min(std::ssize(*draws), count - done), elements + done);
      }
    });
  }
  return inputs;
}

// As in training, each step is enqueued while the one before runs. One more, alone, is timed kernel by kernel.
double measure(Engine& engine, const Graph& graph, const Plan& plan, int64_t runs) {
  using Clock = std::chrono::steady_clock;
  const RunInputs inputs = random_inputs(graph);
  const auto start = [&] {
    if (engine.agrees_to_stop()) throw Interrupted();
    return engine.start({plan}, inputs, [](const std::string&, const Region&, const void*) {});
  };
  engine.session().wait(start());
  std::vector<double> seconds;
  Clock::time_point began = Clock::now();
  for (int64_t run = 1, running = start(); run <= runs; ++run) {
    // A run in tiles is over when start() returns.
    const bool overlaps = run < runs && plan.devices[0].tiles == 0;
    const int64_t next = overlaps ? start() : 0;
    engine.session().wait(running);
    const Clock::time_point now = Clock::now();
    seconds.push_back(std::chrono::duration<double>(now - std::exchange(began, now)).count());
    running = overlaps || run == runs ? next : start();
  }
  engine.session().time_next_run();
  engine.session().wait(start());
  return median(seconds);
}

}  // namespace

Work parse_work(const std::string& name) {
  if (name == "train") return Work::train;
  if (name == "infer") return Work::infer;
  if (name == "optimize") return Work::optimize;
  fail("--mode takes train, infer or optimize, not '{}'.", name);
}

Graph profiled_graph(Engine& engine, const ProfileOptions& options) {
  BatchShape shape = shape_for(engine, options);
  if (options.work == Work::infer) return inference_graph(engine.model(), {shape.inputs});
  if (options.work == Work::optimize) {
    if (options.objective.loss.terms.empty()) shape.target.reset();
    return input_gradient_graph(engine.model(), shape, options.objective);
  }
  validate(options.optimizer);
  if (options.optimizer.kind == OptimizerKind::lbfgs) fail("lbfgs is for `ortrain optimize`.");
  return training_graph(engine.model(), shape, options.objective, options.mode, options.optimizer,
                        engine.backend().options().precision == Precision::fp16);
}

std::string draw_stage(Engine& engine, ProfileOptions options, const std::string& stage) {
  constexpr std::array kStages{"imported", "training", "fused", "final", "program"};
  if (std::ranges::count(kStages, stage) == 0) {
    fail("--dot takes imported, training, fused, final or program, not '{}'.", stage);
  }
  if (stage == "imported") options.work = Work::infer;
  if (stage == "training") options.work = Work::train;
  const Graph graph = profiled_graph(engine, options);
  if (stage == "fused") return to_dot(fuse(graph, engine.backend()));
  if (stage == "final") return to_dot(finish_graph(fuse_for_planning(graph, engine.backend()), {}, engine.backend()));
  if (stage == "program") return to_dot(*make_plan(graph, engine.backend(), engine.execution().plan).program);
  return to_dot(graph);
}

Profile profile(Engine& engine, const ProfileOptions& options) {
  const Graph graph = profiled_graph(engine, options);
  Profile result{question_of(engine, options), make_plan(graph, engine.backend(), engine.execution().plan)};
  result.machine = machine_use(result.plan, engine, options.asked);
  result.host_bytes = predict_host_bytes(result.plan, engine, false);
  // Before a run takes the devices' memory.
  if (auto advice = faster_precision(engine, graph, result.plan)) result.advice.push_back(std::move(*advice));
  if (options.runs > 0 && result.fits()) {
    result.step_seconds = measure(engine, graph, result.plan, options.runs);
    result.timeline = engine.session().timeline();
    result.measured_host_bytes = peak_resident_bytes();
  } else {
    result.timeline = {result.plan.program, simulate(*result.plan.program)};
  }
  if (result.plan.devices.size() > 1) {
    const double summed = result.plan.predicted_seconds * static_cast<double>(result.plan.devices.size());
    result.efficiency = predicted_seconds_alone(graph, engine.backend()) / summed;
  }
  if (options.find_largest) result.largest = find_largest(engine, options);
  return result;
}

}  // namespace ortrain
