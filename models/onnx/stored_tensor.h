// Tensors as ONNX stores them: packed little-endian elements, in the model's file or beside it.
#pragma once

#include <filesystem>
#include <string_view>

#include "models/onnx/onnx_model.h"

namespace ortrain {

// Throws an Error for a shape that no tensor can have.
int64_t stored_bytes(const Shape& shape, ElementType type);
// Throws an Error unless there are exactly as many bytes as the shape needs.
Tensor decode_elements(std::string_view bytes, const Shape& shape, ElementType type);
std::string encode_elements(const Tensor& elements, ElementType type);

// `keys` are those of the tensor's external_data. The data must lie in or below `folder`.
Tensor read_external_elements(const std::filesystem::path& folder, const std::map<std::string, std::string>& keys,
                              const Shape& shape, ElementType type);

}  // namespace ortrain
