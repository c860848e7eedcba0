// Files and arrays as a given model needs them.
#pragma once

#include "data/cases/dataset.h"
#include "training/step/step_graph.h"

namespace ortrain {

// How images become a model's first input.
struct ImageOptions {
  std::vector<float> mean;
  std::vector<float> std;
  Shape resize;
  std::optional<float> replace_nan;
  std::optional<bool> prepared;  // Whether arrays are that input already.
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

// Gives the next batch, and nothing at the end of a pass. The call after that begins the next pass. No pass is empty.
using ExampleStream = std::function<std::optional<Examples>()>;

// A whole set, or the batches of an iterable.
struct OpenData {
  Examples examples;     // Of an iterable, its first batch.
  ExampleStream stream;  // Of an iterable alone. It begins with that batch.
  std::optional<int64_t> length;

  int64_t known_samples() const { return stream ? 0 : examples.pairs.size(); }
};

data::Layout layout_of(const Port& port);
data::Preparation preparation_for(const Model& model, const ImageOptions& options);

// A folder is matched to `names`, which are the first input's, by file name. A file holds one sample for all, or one
// for each.
std::vector<FurtherInput> open_further_inputs(const Model& model, const NamedPaths& paths,
                                              const std::vector<std::string>& names, const ImageOptions& options);

// One name for each channel of the model's output.
std::vector<std::string> channel_names(const data::Dataset& data);

}  // namespace ortrain
