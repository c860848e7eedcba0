// A model on its devices: what training, evaluation, prediction and optimisation all start from.
#pragma once

#include <algorithm>
#include <list>
#include <set>

#include "data/raster/raster.h"
#include "executor/session.h"
#include "jobs/devices.h"
#include "models/model.h"
#include "training/step/geometry.h"

namespace ortrain {

// A graph, planned.
struct Step {
  Plan plan;
  std::map<std::string, TensorType> outputs;
};

// The inputs of a run, by name. Those that the graph lacks are not read.
struct RunInputs {
  std::map<std::string, data::Raster> rasters;
  NamedTensors tensors;
};

using OutputSink = decltype(Feed::write);

// A run in flight whose outputs are gathered in memory.
struct PendingRun {
  int64_t number = 0;
  std::shared_ptr<NamedTensors> outputs;
};

class Engine {
 public:
  // The observer must outlive the engine.
  Engine(const std::filesystem::path& model, const LoadOptions& load, ExecutionOptions execution, Observer& observer);

  const Model& model() const { return model_; }
  const SizeRules& geometry() const { return geometry_; }
  Backend& backend() { return *backend_; }
  const ExecutionOptions& execution() const { return execution_; }
  // The first call hands the weights to the devices.
  Session& session();
  // Among several processes, only the one that leads prints and writes.
  bool leads() const { return backend_->rank() == 0; }
  // Deaf in a process that does not lead.
  Observer& observer() { return leads() ? *observer_ : deaf_; }

  // Whether the leader's observer wants to stop. All processes ask together, and so stop at the same step.
  bool agrees_to_stop();

  // Throws an Error if the graph does not fit. Unless `quiet`, the observer hears those of the planner's notes that are
  // new. `memory`, if given, takes the place of the user's budgets.
  Step compile(const Graph& graph, bool quiet = false, const std::vector<int64_t>& memory = {});
  int64_t start(const Step& step, RunInputs inputs, OutputSink write);
  PendingRun start(const Step& step, RunInputs inputs);
  NamedTensors finish(const PendingRun& run);

  // The model's own, and what training has added.
  Metadata& metadata() { return metadata_; }
  const Metadata& metadata() const { return metadata_; }
  // Writes the user's graph with the present weights. Throws an Error if they are not finite.
  void save(const std::filesystem::path& file);

 private:
  Model model_;
  SizeRules geometry_;
  Metadata metadata_;
  ExecutionOptions execution_;
  Observer* observer_;
  Observer deaf_;
  std::set<std::string> told_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Session> session_;
};

// The steps of the most recent shapes. Data of many sizes would otherwise fill memory with programs.
template <typename Key>
class StepCache {
 public:
  StepCache(Engine& engine, std::function<Graph(const Key&)> build, bool quiet = false,
            std::vector<int64_t> memory = {})
      : engine_(engine), build_(std::move(build)), quiet_(quiet), memory_(std::move(memory)) {}

  Step get(const Key& key) {
    const auto found = std::ranges::find(steps_, key, &Entry::first);
    if (found != steps_.end()) {
      steps_.splice(steps_.begin(), steps_, found);
    } else {
      steps_.emplace_front(key, engine_.compile(build_(key), quiet_ || !steps_.empty(), memory_));
      if (steps_.size() > kKept) steps_.pop_back();
    }
    return steps_.front().second;
  }

 private:
  using Entry = std::pair<Key, Step>;
  static constexpr size_t kKept = 24;

  Engine& engine_;
  std::function<Graph(const Key&)> build_;
  bool quiet_;
  std::vector<int64_t> memory_;
  std::list<Entry> steps_;
};

bool is_finite(const Tensor& tensor);
// Throws an Error that says that training has diverged.
void require_finite(const std::string& name, const Tensor& variable);

}  // namespace ortrain
