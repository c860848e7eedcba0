// The groups of options that several commands take.
#pragma once

#include "cli/command.h"
#include "jobs/result_files.h"
#include "jobs/train.h"

namespace ortrain {

// The model, and where it runs.
struct EngineArguments {
  std::filesystem::path model;
  LoadOptions load;
  ExecutionOptions execution;

  void declare_model(Options& options);
  // What changes a model for training.
  void declare_repairs(Options& options);
  void declare_execution(Options& options);

  // Mutes the console in a process that does not lead.
  std::unique_ptr<Engine> open(Console& console) const;
};

// How to train, apart from where the data come from and where the run goes.
struct TrainArguments {
  TrainOptions train;
  DataOptions data;
  NamedPaths further;
  std::optional<double> validation_split;
  Shape crop;
  bool resume = false;
  bool overwrite = false;

  void declare(Options& options);
  // Completes `train` once the options have their values, and throws for those that cannot work.
  void settle(bool has_validation_data, uint64_t seed);
};

void declare_prediction(Options& options, PredictOptions& predict);
// All but the place itself.
void declare_result_files(Options& options, FileOptions& files);
void declare_images(Options& options, ImageOptions& images);
void declare_named_paths(Options& options, const std::string& name, const std::string& help, NamedPaths& paths);
void declare_further_inputs(Options& options, NamedPaths& paths);
void declare_batch(Options& options, std::optional<int64_t>& batch);
// Those of the images as well.
void declare_data(Options& options, DataOptions& data);
void declare_objective(Options& options, Objective& objective);
void declare_optimizer(Options& options, OptimizerOptions& optimizer);
// All but the rate itself, whose default differs between commands.
void declare_schedule(Options& options, Schedule& schedule, const std::string& period);

}  // namespace ortrain
