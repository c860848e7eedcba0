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
  std::string normalize;  // These three as the parsers in data/ take them.
  std::string bands;
  std::string axes;
  std::vector<double> spacing;
  std::optional<bool> prepared;  // Whether arrays are that input already.
  bool ignore_metadata = false;
};

struct DataOptions {
  ImageOptions images;
  std::string classes;             // As data::ClassMap::parse() takes them. By default the model's, else surveyed.
  std::string ignore_label;        // A list.
  std::optional<data::Task> task;  // By default the model's, else what the targets and its head say.
  std::filesystem::path weight_maps;
  bool skip_unpaired = false;
  bool guess_pairs = false;
  bool ignore_geometry = false;
  std::optional<int64_t> cache_bytes;
};

// The files of the model's inputs after the first, by input name.
using NamedPaths = std::map<std::string, std::filesystem::path>;

// For each of those inputs: if it has no samples, such as a scalar, its value in every batch; otherwise nothing.
using SharedInputs = std::vector<data::Raster>;

struct FurtherInputs {
  SharedInputs shared;
  std::vector<data::FurtherFiles> files;  // Of the others, in their order, which is that of Sample::further.
};

struct Examples {
  data::Dataset pairs;
  SharedInputs shared;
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

// At the size of the model's example, to tell what it ends in.
BoundOutput first_output_of(const Model& model);
inline Head head_of(const Model& model) { return first_output_of(model).head; }

data::Layout layout_of(const Port& port);
// Of the model's first input.
data::Layout layout_for(const Model& model, const ImageOptions& options);
data::Preparation preparation_for(const Model& model, const ImageOptions& options);

FurtherInputs find_further_inputs(const Model& model, const NamedPaths& paths, const ImageOptions& options);

// Images that have no targets, with their further inputs.
class PlainInputs {
 public:
  PlainInputs(const Model& model, const data::ImageSet& items, const NamedPaths& further, const ImageOptions& options);

  // As the model is fed it. `source` is the item's image.
  data::Sample sample(int64_t index, const data::Image& source) const;
  const SharedInputs& shared() const { return further_.shared; }

 private:
  data::Preparation preparation_;
  FurtherInputs further_;
  std::vector<data::ImageSet> further_items_;
};

// One name for each channel of the model's output.
std::vector<std::string> channel_names(const data::Dataset& data);

}  // namespace ortrain
