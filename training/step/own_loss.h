// A loss that the user gives as an ONNX graph.
#pragma once

#include "training/step/embed.h"

namespace ortrain {

// Its inputs are `output`, `target` and perhaps `weight`, in the model's own layout, and its output is a scalar.
class OwnLoss {
 public:
  // `name` is for messages. Throws an Error if the graph is no such loss.
  OwnLoss(std::string bytes, std::string name);
  static std::shared_ptr<const OwnLoss> read(const std::filesystem::path& file);

  const std::string& bytes() const { return bytes_; }
  // The values are channels-last, and `to_users` gives them the model's layout. `weight` may be kNoValue.
  ValueId add_to(Graph& graph, ValueId output, ValueId target, ValueId weight, const std::vector<int>& to_users) const;

 private:
  std::string bytes_;
  std::string name_;
  FixedModel graph_;
};

}  // namespace ortrain
