// What the user asked for, as a value. option_table.cpp has a row for each field.
#pragma once

#include "data/output/writer.h"
#include "data/sampling/batches.h"
#include "models/unet.h"
#include "recipe/execution.h"
#include "recipe/options.h"
#include "training/feed/examples.h"
#include "training/step/rate_schedule.h"

namespace ortrain {

inline constexpr int64_t kDefaultEpochs = 10;

struct ValidationOptions {
  std::filesystem::path images;
  std::filesystem::path masks;
  NamedPaths further;
  std::optional<double> split;
  bool splits_pages = false;
  std::optional<int64_t> folds;
  int64_t fold = 0;
  int64_t every = 1;     // Epochs.
  int64_t patience = 0;  // Epochs without improvement after which training stops; 0 never does.
  std::string monitor = "loss";

  bool holds_out() const { return split || folds; }
};

struct ResultOptions {
  // By default values for a .npy file or a model that has learnt values, and masks otherwise.
  std::optional<data::Rendering> rendering;
  std::optional<float> threshold;
  std::string value_range;
  std::string format;  // Of the files in a folder, as an extension without its dot.
  bool overlay = false;
  std::filesystem::path per_case;
};

// How the model predicts.
struct UsageOptions {
  std::string window;    // A size, "whole", or empty for as in training.
  double overlap = 0.5;  // Of neighbouring windows.
  bool mirrors = false;
  std::vector<std::filesystem::path> ensemble;
  bool any_range = false;
};

// Of `new recipe`.
struct ChoosingOptions {
  std::filesystem::path dataset;
  double minutes = 10;
};

struct ExportOptions {
  std::optional<data::Coding::Type> pixels;
  std::vector<std::string> authors;
  std::string license;
};

// Of `profile` and `inspect`.
struct StudyOptions {
  Shape size;
  std::string mode = "train";
  bool run = false;
  bool largest = false;
  std::filesystem::path trace;
  std::string dot;
};

struct CellOptions {
  int count = 32;
  int side = 128;
};

struct Recipe {
  // With the command's defaults.
  explicit Recipe(Command command);

  Command command;
  Settings given;  // What the fields were made of.

  std::filesystem::path model;
  LoadOptions load;  // Its seed is that of every random draw.
  ExecutionOptions execution;

  std::filesystem::path images;
  std::filesystem::path masks;
  std::vector<std::filesystem::path> inputs;  // To predict.
  NamedPaths further;
  DataOptions data;
  int64_t batch = 4;
  Shape crop;
  std::string augment;
  data::Sampling sampling;
  ValidationOptions validation;

  Objective objective;
  OptimizerOptions optimizer;
  Schedule schedule;
  Mode mode{.batch_statistics = true, .dropout = true};
  // A step is one update, however many batches it accumulates.
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  std::optional<int64_t> epoch_batches;
  std::optional<double> input_rate;  // Of `optimize`.
  int64_t history = 10;              // Of L-BFGS.
  int64_t checkpoint_every = 0;

  std::filesystem::path out;
  bool resume = false;
  bool overwrite = false;
  bool dry_run = false;
  UsageOptions usage;
  ResultOptions results;
  ExportOptions exporting;
  StudyOptions study;
  UNetOptions unet;
  CellOptions cells;
  ChoosingOptions choosing;

  std::filesystem::path config;
  bool json = false;
  bool ignored = false;  // For flags that a command takes only so that another's options can be given as they are.
};

// The rows of the recipe's command, on its fields.
Options options_of(Recipe& recipe);

// Throws a UsageError for a value of the wrong kind, and for rivals.
Recipe recipe_of(Command command, const Settings& settings);
// Every recorded option that has an effect, defaults included, in its one spelling.
Settings settings_of(Recipe recipe);
// Those of the settings whose options have the trait.
Settings having(Option::Trait trait, Command command, Settings settings);

// `upper`, and what it neither has nor overrules of `lower`. It overrules rivals, as --steps does `epochs`, and what it
// leaves without effect, as --optimizer sgd does `beta1`.
Settings laid_over(Command command, const Settings& upper, Settings lower);

// Throw a UsageError for a required option that is missing, and an Error for one that is given but has no effect.
void require_complete(Recipe recipe);
void require_effect(Recipe recipe);

std::vector<std::filesystem::path> files_read(Recipe recipe);

}  // namespace ortrain
