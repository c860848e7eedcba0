// What lies behind a Model.
#pragma once

#include "models/model.h"
#include "models/roles.h"

namespace ortrain {

struct ImportedModel {
  OnnxModel onnx;
  std::vector<std::string> wanted_outputs;
  std::vector<const OnnxNode*> nodes;  // Those of `onnx` that the wanted outputs need.
  Roles roles;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<std::string> notes;
};

}  // namespace ortrain
