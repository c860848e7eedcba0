// Results as files: one .npy file, one image or stack, or a folder.
#pragma once

#include "jobs/predict.h"

namespace ortrain {

struct FileOptions {
  std::filesystem::path out;
  // By default values for a .npy file or a model that has learnt values, and masks otherwise.
  std::optional<data::Rendering> rendering;
  std::optional<float> threshold;
  bool overlay = false;  // Also write NAME_overlay.png: the predicted classes in colour over the image.
  std::vector<std::filesystem::path> other_inputs;  // Such as the model. No result may replace them.
};

data::Rendering parse_rendering(const std::string& name);
bool is_npy_name(const std::filesystem::path& path);

// The samples of folders and files, in the order given.
data::ImageSet open_items(const Model& model, const std::vector<std::filesystem::path>& paths);

// Files for tensors like `port`, one for each of `items`, which must outlive the result. Throws an Error if they would
// replace an item's own file, one of `other_inputs`, or one another.
std::unique_ptr<Destination> make_result_files(const data::ImageSet& items, const Port& port,
                                               const std::filesystem::path& out, const data::OutputOptions& look,
                                               std::vector<std::filesystem::path> other_inputs, bool overlay = false);

// Gives the number of samples.
int64_t predict_files(Engine& engine, const std::vector<std::filesystem::path>& inputs, PredictOptions options,
                      const FileOptions& files);

}  // namespace ortrain
