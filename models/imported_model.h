// What lies behind a Model.
#pragma once

#include <mutex>

#include "models/model.h"
#include "models/repair/roles.h"

namespace ortrain {

struct ImportedModel {
  OnnxModel onnx;
  std::vector<std::string> wanted_outputs;
  std::vector<const OnnxNode*> nodes;  // Those of `onnx` that the wanted outputs need.
  Roles roles;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<std::string> notes;
  // Found when they are first asked for.
  std::once_flag size_rules_found;
  std::vector<SizeRule> size_rules;
};

}  // namespace ortrain
