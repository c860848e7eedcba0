#include "training/profile.h"

#include <unistd.h>

#include <chrono>
#include <fstream>

#include "runtime/error.h"
#include "runtime/random.h"
#include "training/train.h"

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
    frame = frame_to_train_in(engine, size);
  }
  BatchShape shape{.inputs = model.input_shapes(options.batch, shape_of(frame->input))};
  const BoundModel bound = model.bind(shape.inputs);
  shape.target = bound.graph.shape(bound.outputs.front().value);
  shape.has_counted = engine.geometry().maps_images() && frame->kept != whole(frame->output);
  return shape;
}

int64_t resident_bytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

// What this process holds after loading and planning, and what a run adds to that.
int64_t predict_host_bytes(const Plan& plan, Backend& backend) {
  int64_t bytes = resident_bytes();
  for (size_t i = 0; i < plan.devices.size(); ++i) {
    const DeviceInfo& device = backend.devices()[i];
    if (device.rank != backend.rank()) continue;
    bytes += plan.devices[i].host_bytes + (device.shares_host_memory ? plan.devices[i].planned_bytes : 0);
  }
  return bytes;
}

RunInputs random_inputs(const Graph& graph) {
  RunInputs inputs{.tensors = OptimizerControls{}.inputs()};
  inputs.tensors[kDropoutKey] = Tensor({}, DType::i64);
  for (const Value& value : graph.values) {
    if (value.kind != ValueKind::input || inputs.tensors.contains(value.name)) continue;
    inputs.rasters[value.name] = data::Raster(value.type.shape, [](const Region& region, float* elements) {
      for (int64_t i = 0, count = element_count(region); i < count; ++i) elements[i] = uniform(0, i);
    });
  }
  return inputs;
}

double measure(Engine& engine, const Graph& graph, const Plan& plan, int64_t runs) {
  std::vector<double> seconds;
  for (int64_t run = 0; run <= runs; ++run) {
    if (engine.observer().wants_stop()) throw Interrupted();
    const auto began = std::chrono::steady_clock::now();
    engine.session().wait(
        engine.start({plan}, random_inputs(graph), [](const std::string&, const Region&, const void*) {}));
    if (run > 0) seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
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

Profile profile(Engine& engine, const ProfileOptions& options) {
  const Graph graph = profiled_graph(engine, options);
  Profile result{.plan = make_plan(graph, engine.backend(), engine.execution().plan)};
  result.host_bytes = predict_host_bytes(result.plan, engine.backend());
  if (options.runs > 0 && result.plan.fits) result.step_seconds = measure(engine, graph, result.plan, options.runs);
  return result;
}

}  // namespace ortrain
