#include "jobs/engine.h"

#include "backends/cpu/backend.h"
#include "compiler/program/analysis.h"
#include "executor/agreement.h"
#include "executor/machine_limits.h"
#include "executor/speeds.h"
#include "executor/trials.h"
#include "training/step/finite.h"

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

Engine::Engine(const Recipe& recipe, Observer& observer)
    : model_(recipe.model, recipe.load), geometry_(model_), execution_(recipe.execution), observer_(&observer) {
  try {
    card = read_card(model_.metadata());
  } catch (const Error& error) {
    fail("{}: {}", recipe.model.string(), error.what());
  }
  backend_ = open_backend(execution_, observer);
  execution_.plan = with_machine_limits(execution_.plan, execution_.spill_directory, *backend_);
  if (!leads()) observer.steps_back();
  for (const std::string& note : measure_unequal_devices(*backend_)) this->observer().note(note);
}

Session& Engine::session() {
  if (!session_) {
    NamedTensors variables = model_.take_variables();
    if (!is_alone()) require_agreement(*backend_, "the model's weights", digests_of(variables));
    session_ = std::make_unique<Session>(*backend_, std::move(variables), SessionOptions{execution_.spill_directory});
  }
  return *session_;
}

bool Engine::agrees_to_stop() { return leaders_choice(*backend_, observer().wants_stop()); }

Step Engine::compile(const Graph& graph, bool quiet, const std::vector<int64_t>& memory) {
  PlanOptions options = execution_.plan;
  if (!memory.empty()) options.memory = memory;
  Step step{
      .plan = make_tried_plan(graph, *backend_, options, *make_cpu_backend({"cpu:0"}, {.direct_convolutions = true}))};
  std::vector<std::string> notes =
      execution_.log_placement ? placement_log(*step.plan.program) : std::vector<std::string>();
  notes.insert(notes.begin(), step.plan.notes.begin(), step.plan.notes.end());
  for (const std::string& note : notes) {
    if (!quiet && step.plan.fits && told_.insert(note).second) observer().note(note);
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
  const auto progress = [this, may_stop = step.is_interruptible && is_alone()](int64_t done, int64_t total) {
    observer().progress("tiles", done, total);
    if (may_stop && observer().wants_stop()) throw Interrupted();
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

NamedTensors Engine::weights() {
  NamedTensors all;
  for (const std::string& name : model_.variable_names()) all[name] = session().variable(name);
  return all;
}

void Engine::set_weights(NamedTensors weights) {
  for (auto& [name, value] : weights) session().set_variable(name, std::move(value));
}

void Engine::with_weights(NamedTensors weights, const std::function<void()>& work) {
  NamedTensors own;
  for (const auto& [name, value] : weights) own[name] = session().variable(name);
  set_weights(std::move(weights));
  try {
    work();
  } catch (...) {
    set_weights(own);
    throw;
  }
  set_weights(std::move(own));
}

// Of the weights that have one.
NamedTensors Engine::averages() {
  NamedTensors all;
  for (const std::string& name : session().variable_names()) {
    if (!name.ends_with(kAverageSlot)) continue;
    const std::string weight = name.substr(0, name.rfind('/'));
    const Tensor offset = session().variable(name);
    Tensor& average = all[weight] = session().variable(weight);
    std::ranges::transform(average.floats(), offset.floats(), average.floats().begin(), std::plus());
  }
  return all;
}

void Engine::with_averages(const std::function<void()>& work) { with_weights(averages(), work); }

void Engine::adopt_averages() {
  for (auto& [name, average] : averages()) {
    session().set_variable(text("{}/{}", name, kAverageSlot), Tensor(average.shape()));
    session().set_variable(name, std::move(average));
  }
}

void Engine::reset_optimizer() {
  const std::vector<std::string> weights = model_.variable_names();
  for (const std::string& name : session().variable_names()) {
    if (std::ranges::binary_search(weights, name)) continue;
    const TensorType type = session().variable(name).type();
    session().set_variable(name, Tensor(type.shape, type.dtype));
  }
}

void Engine::save(const std::filesystem::path& file) {
  // Every process takes part in fetching a variable, so all ask in one order.
  NamedTensors fetched = is_alone() ? NamedTensors{} : weights();
  const auto fetch = [&](const std::string& name) {
    Tensor value = is_alone() ? session().variable(name) : std::move(fetched.at(name));
    require_finite(name, value);
    return value;
  };
  if (leads()) model_.save(file, fetch, metadata_of(card));
}

}  // namespace ortrain
