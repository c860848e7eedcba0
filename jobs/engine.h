// A model on its devices: what training, evaluation, prediction and optimisation all start from.
#pragma once

#include <set>

#include "executor/session.h"
#include "jobs/devices.h"
#include "recipe/model_card.h"
#include "training/feed/run_inputs.h"
#include "training/step/geometry.h"

namespace ortrain {

// A graph, planned.
struct Step {
  Plan plan;
  std::map<std::string, TensorType> outputs;
  // Whether a request to stop may end a long run in its middle, by Interrupted.
  bool is_interruptible = false;
};

using OutputSink = decltype(Feed::write);

// A run in flight whose outputs are gathered in memory.
struct PendingRun {
  int64_t number = 0;
  std::shared_ptr<NamedTensors> outputs;
};

class Engine {
 public:
  // Takes the recipe's model and devices. The observer must outlive the engine.
  Engine(const Recipe& recipe, Observer& observer);

  const Model& model() const { return model_; }
  const SizeRules& geometry() const { return geometry_; }
  Backend& backend() { return *backend_; }
  const ExecutionOptions& execution() const { return execution_; }
  // The first call hands the weights to the devices.
  Session& session();
  // Among several processes, only the one that leads prints and writes.
  bool leads() const { return backend_->rank() == 0; }
  bool is_alone() const { return backend_->devices().back().rank == 0; }
  // Deaf in a process that does not lead.
  Observer& observer() { return leads() ? *observer_ : deaf_; }

  // Whether the leader's observer wants to stop. All processes ask together, and so stop at the same step.
  bool agrees_to_stop();

  // The plan need not fit. Unless `quiet`, the observer hears those of the planner's notes that are new. `memory`, if
  // given, takes the place of the user's budgets.
  Step compile(const Graph& graph, bool quiet = false, const std::vector<int64_t>& memory = {});
  int64_t start(const Step& step, RunInputs inputs, OutputSink write);
  PendingRun start(const Step& step, RunInputs inputs);
  NamedTensors finish(const PendingRun& run);

  // The model's own at first, and then that of the latest training.
  ModelCard card;
  // The optimiser whose state the variables hold, if that is sound.
  std::optional<OptimizerKind> optimizer;

  // Weights and moving statistics. All processes make these calls together.
  NamedTensors weights();
  void set_weights(NamedTensors weights);
  // Does the work with other weights, and puts the present ones back however it ends.
  void with_weights(NamedTensors weights, const std::function<void()>& work);
  // The same with the weights' moving averages, if training keeps any.
  void with_averages(const std::function<void()>& work);
  // Makes them the weights for good.
  void adopt_averages();
  // Takes all other variables back to how they began.
  void reset_optimizer();
  // Writes the user's graph with the present weights and the card. Throws an Error if they are not finite.
  void save(const std::filesystem::path& file);

 private:
  NamedTensors averages();

  Model model_;
  SizeRules geometry_;
  ExecutionOptions execution_;
  Observer* observer_;
  Observer deaf_;
  std::set<std::string> told_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Session> session_;
};

}  // namespace ortrain
