// What an exporter has removed from a model, as far as its traces show.
#pragma once

#include "models/onnx/onnx_model.h"

namespace ortrain {

// A paragraph for each loss that matters to training, with the way to avoid it.
std::vector<std::string> export_notes(const OnnxModel& model);

}  // namespace ortrain
