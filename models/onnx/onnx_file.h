// ONNX files, in and out.
#pragma once

#include <filesystem>
#include <functional>

#include "models/onnx/onnx_model.h"

namespace ortrain {

// With external data read and local functions inlined. Errors do not name the file.
OnnxModel read_onnx(const std::filesystem::path& file);
// The same from the content of a file that has no external data.
OnnxModel parse_onnx(std::string_view bytes);

// Gives the elements of the initializers that the model does not hold.
using ElementSource = std::function<Tensor(const std::string& name)>;

// A single file cannot pass 2 GiB.
inline constexpr int64_t kMaxEmbeddedBytes = 2'000'000'000;

// The content of such a file, for a model that holds all its weights and fits one.
std::string serialise_onnx(const OnnxModel& model);

// Whole or not at all. Weights go to FILE.data if together they pass `most_embedded` bytes.
void write_onnx(const std::filesystem::path& file, const OnnxModel& model, const ElementSource& source = {},
                int64_t most_embedded = kMaxEmbeddedBytes);

}  // namespace ortrain
