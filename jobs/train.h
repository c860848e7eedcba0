// The training loop.
#pragma once

#include "data/sampling/augment.h"
#include "training/feed/batch.h"
#include "training/run/run_folder.h"
#include "training/step/rate_schedule.h"

namespace ortrain {

inline constexpr int64_t kDefaultEpochs = 10;

struct TrainOptions {
  Objective objective;
  OptimizerOptions optimizer;
  Schedule schedule;
  data::Augmentation augmentation;
  std::optional<int64_t> batch;
  // One of the two. A step is one update, however many batches it accumulates.
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  uint64_t seed = 0;
  bool freeze_bn = false;
  bool dropout = true;

  int64_t validate_every = 1;  // Epochs.
  // Stops when the validation loss has not improved for this many epochs; 0 never does.
  int64_t patience = 0;

  std::filesystem::path out;  // The run's folder. If empty nothing is written, and the weights stay in the engine.
  Earlier earlier = Earlier::refuse;
  int64_t checkpoint_every = 0;  // Steps; 0 for every five minutes. There is always one at the end.
  // Gives the text of options.toml, if the run is to have one.
  std::function<std::string(const RunStart&)> option_file;
};

struct TrainResult {
  enum class End { finished, stopped_early, interrupted };

  End end = End::finished;
  int64_t steps = 0;
  double loss = 0;          // Of the last step, before its update.
  double step_seconds = 0;  // The median.
  Plan plan;                // Of the largest batch.
  std::vector<EpochRecord> history;
};

// Throws an Error for options that cannot work, before any data is read.
void validate(const TrainOptions& options, bool has_validation_data);

TrainResult train(Engine& engine, const Examples& training, const std::optional<Examples>& validation,
                  const TrainOptions& options);

// The parts of a step. `number` counts the run's batches, and chooses what dropout drops.
Graph training_graph(Engine& engine, const BatchShape& shape, const TrainOptions& options);
RunInputs training_inputs(const Engine& engine, const Batch& batch, const OptimizerControls& controls, uint64_t seed,
                          int64_t number);
// Throws an Error if training has diverged.
double finite_loss(const NamedTensors& outputs, int64_t step);

double median(std::vector<double> values);

}  // namespace ortrain
