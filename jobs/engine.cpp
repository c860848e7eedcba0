#include "jobs/engine.h"

#include <cmath>

#include "compiler/program/analysis.h"
#include "executor/agreement.h"
#include "executor/speeds.h"
#include "runtime/error.h"

namespace ortrain {

namespace {

std::string digests_of(const NamedTensors& variables) {
  std::string lines;
  for (const auto& [name, tensor] : variables) {
    const std::string_view bytes(reinterpret_cast<const char*>(tensor.data()), tensor.bytes());
    lines += text("{} with digest {:x}\n", name, std::hash<std::string_view>()(bytes));
  }
  return lines;
}

}  // namespace

Engine::Engine(const std::filesystem::path& model, const LoadOptions& load, ExecutionOptions execution,
               Observer& observer)
    : model_(model, load),
      geometry_(model_),
      metadata_(model_.metadata()),
      execution_(std::move(execution)),
      observer_(&observer),
      backend_(open_backend(execution_, observer)) {
  for (const std::string& note : measure_unequal_devices(*backend_)) this->observer().note(note);
}

Session& Engine::session() {
  if (!session_) {
    NamedTensors variables = model_.take_variables();
    if (backend_->devices().back().rank > 0) require_agreement(*backend_, "the model's weights", digests_of(variables));
    session_ = std::make_unique<Session>(*backend_, std::move(variables), SessionOptions{execution_.spill_directory});
  }
  return *session_;
}

bool Engine::agrees_to_stop() { return leaders_choice(*backend_, observer().wants_stop()); }

Step Engine::compile(const Graph& graph, bool quiet, const std::vector<int64_t>& memory) {
  PlanOptions options = execution_.plan;
  if (!memory.empty()) options.memory = memory;
  Step step{.plan = make_plan(graph, *backend_, options)};
  require_fit(step.plan);
  std::vector<std::string> notes =
      execution_.log_placement ? placement_log(*step.plan.program) : std::vector<std::string>();
  notes.insert(notes.begin(), step.plan.notes.begin(), step.plan.notes.end());
  for (const std::string& note : notes) {
    if (!quiet && told_.insert(note).second) observer().note(note);
  }
  for (const Output& output : graph.outputs) step.outputs[output.name] = graph.values[output.value].type;
  return step;
}

int64_t Engine::start(const Step& step, RunInputs inputs, OutputSink write) {
  auto read = [inputs = std::move(inputs)](const std::string& name, const Region& region, void* elements) {
    if (const auto raster = inputs.rasters.find(name); raster != inputs.rasters.end()) {
      raster->second.read(region, static_cast<float*>(elements));
      return;
    }
    const Tensor& tensor = inputs.tensors.at(name);
    copy_box(region, tensor.data(), whole(tensor.shape()), elements, region, size_of(tensor.dtype()));
  };
  const auto progress = [this](int64_t done, int64_t total) {
    observer().progress("tiles", done, total);
    if (observer().wants_stop()) throw Interrupted();
  };
  return session().start(step.plan, {std::move(read), std::move(write), progress});
}

PendingRun Engine::start(const Step& step, RunInputs inputs) {
  const auto outputs = std::make_shared<NamedTensors>();
  for (const auto& [name, type] : step.outputs) outputs->try_emplace(name, type.shape, type.dtype);
  const auto write = [outputs](const std::string& name, const Region& region, const void* elements) {
    Tensor& tensor = outputs->at(name);
    copy_box(region, elements, region, tensor.data(), whole(tensor.shape()), size_of(tensor.dtype()));
  };
  return {start(step, std::move(inputs), write), outputs};
}

NamedTensors Engine::finish(const PendingRun& run) {
  session().wait(run.number);
  return std::move(*run.outputs);
}

void Engine::save(const std::filesystem::path& file) {
  // Every process takes part in fetching a variable, so all ask in one order.
  const auto fetch = [&](const std::string& name) {
    Tensor value = session().variable(name);
    require_finite(name, value);
    return value;
  };
  if (backend_->devices().back().rank == 0) return model_.save(file, fetch, metadata_);
  NamedTensors variables;
  for (const std::string& name : model_.variable_names()) variables[name] = fetch(name);
  if (leads()) model_.save(file, [&](const std::string& name) { return std::move(variables.at(name)); }, metadata_);
}

bool is_finite(const Tensor& tensor) {
  return tensor.dtype() != DType::f32 || std::ranges::all_of(tensor.floats(), [](float x) { return std::isfinite(x); });
}

void require_finite(const std::string& name, const Tensor& variable) {
  if (is_finite(variable)) return;
  fail(
      "training has diverged: '{}' is no longer finite. Try a lower --lr, --warmup or --clip-norm. What was saved "
      "before is unharmed.",
      name);
}

}  // namespace ortrain
