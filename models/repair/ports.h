// ONNX does not say which axis of an input or output is which, so that follows from what the model does with it.
#pragma once

#include "models/imported_model.h"

namespace ortrain {

// Fills in the model's inputs and outputs, by lowering it at a size that it takes.
// Throws an Error if there is none to be found, which is also how a malformed node shows.
void find_ports(ImportedModel& model);

}  // namespace ortrain
