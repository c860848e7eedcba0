// Results as files: one .npy file, one image or stack, or a folder.
#pragma once

#include "jobs/destination.h"
#include "jobs/engine.h"

namespace ortrain {

bool is_npy_name(const std::filesystem::path& path);

// Files in the recipe's --out for tensors like `port`, one for each of `items`, which must outlive the result. Throws
// an Error if they cannot be written, or would replace an input, one another or, in a folder, someone else's file.
// `factors` are how many of a source's pixels one of its result covers; by default the two cover the same.
std::unique_ptr<Destination> make_result_files(const data::ImageSet& items, const Port& port, const Recipe& recipe,
                                               const data::OutputOptions& look, std::vector<double> factors = {});

// How the recipe has a model's output shown. `to_tensor` if it goes into an array or a .npy file.
data::OutputOptions look_of(const Recipe& recipe, const Engine& engine, bool to_tensor);

}  // namespace ortrain
