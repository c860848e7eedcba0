// What people hand over in place of an ONNX model.
#pragma once

#include <filesystem>

namespace ortrain {

// Throws an Error, which does not name the file, if it is missing, empty, or recognisably something else.
void refuse_wrong_file(const std::filesystem::path& file);

}  // namespace ortrain
