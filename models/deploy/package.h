// A BioImage.IO package as a model.
#pragma once

#include <filesystem>
#include <optional>

#include "models/onnx/onnx_model.h"

namespace ortrain {

// The entry of the metadata that then holds the package's preprocessing as our options, a line of NAME=VALUE each.
inline constexpr const char* kPreparationKey = "ortrain.preparation";

// Its ONNX weights, with the postprocessing as their last nodes. Absent if the file is no such package, be it zipped or
// given by its rdf.yaml. Errors do not name the file.
std::optional<OnnxModel> read_package(const std::filesystem::path& file);

}  // namespace ortrain
