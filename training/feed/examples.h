// Files and arrays as a given model needs them.
#pragma once

#include "data/cases/dataset.h"
#include "jobs/engine.h"
#include "training/step/step_graph.h"

namespace ortrain {

// How images become a model's first input. Mean and deviation default to those that the model was trained with.
struct ImageOptions {
  std::vector<float> mean;
  std::vector<float> std;
  Shape resize;
  std::optional<float> replace_nan;
};

struct DataOptions {
  ImageOptions images;
  std::string classes;       // As data::ClassMap::parse() takes them. By default the model's, else surveyed.
  std::string ignore_label;  // A list.
  bool skip_unpaired = false;
  std::optional<int64_t> cache_bytes;
};

// The files of the model's inputs after the first, by input name.
using NamedPaths = std::map<std::string, std::filesystem::path>;

// One of the model's inputs after the first.
struct FurtherInput {
  data::Raster shared;                   // If the input has no samples, such as a scalar: its value in every batch.
  std::optional<data::Dataset> samples;  // Otherwise: one for each of the first input's, in that order.
};

struct Examples {
  data::Dataset pairs;
  std::vector<FurtherInput> further;

  // As Dataset::split().
  std::pair<Examples, Examples> split(double fraction, uint64_t seed) const;
};

data::Layout layout_of(const Port& port);
data::Preparation preparation_for(const Engine& engine, const ImageOptions& options);
data::DatasetOptions dataset_options(const Engine& engine, const DataOptions& options, const Loss& loss);

// A folder is matched to `names`, which are the first input's, by file name. A file holds one sample for all, or one
// for each.
std::vector<FurtherInput> open_further_inputs(const Model& model, const NamedPaths& paths,
                                              const std::vector<std::string>& names, const ImageOptions& options);

// The observer hears the data's warnings.
Examples open_examples(Engine& engine, const std::filesystem::path& images, const std::filesystem::path& targets,
                       const NamedPaths& further, const data::DatasetOptions& options);

// Tells the observer which mask value means which class.
void tell_classes(Engine& engine, const data::Dataset& data);

// What a trained model remembers of its data, in its metadata.
void remember_data(Engine& engine, const data::Dataset& data, const Loss& loss);
std::optional<data::ClassMap> remembered_classes(const Engine& engine);
// Those of the loss that the model was last trained with; none if it was not trained here.
Loss remembered_loss(const Engine& engine);
// Whether it was last trained on targets that are numbers and no masks, as a denoiser is.
bool has_learnt_values(const Engine& engine);

// One name for each channel of the model's output.
std::vector<std::string> channel_names(const data::Dataset& data);

}  // namespace ortrain
