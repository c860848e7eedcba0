// The optimiser's step.
#pragma once

#include "ops/arithmetic.h"
#include "runtime/graph.h"

namespace ortrain {

// Inputs: three scalars, which are the learning rate (f32), the gradients' scale (f32) and the step's number (f64),
// as UpdateStep takes them; then, for each of any number of weights: its gradient, the weight, and its slots.
// Outputs, for each weight: the new weight and the new slots, in the memory of the old ones or not.
// A graph has one node a weight; the executor merges those of a device into one launch. The op splits like an
// element-wise one when it has one weight, and not at all otherwise.
class Update final : public Op {
 public:
  explicit Update(UpdateRule rule) : rule(rule) {}

  static constexpr int kScalars = 3;
  UpdateRule rule;

  int inputs_per_weight() const { return 2 + rule.slots(); }
  int outputs_per_weight() const { return 1 + rule.slots(); }

  std::string name() const override { return "Update"; }
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  Domain domain(const Signature& signature) const override;
  bool may_overwrite(int output, int input) const override;
  InputRole role(const Signature& /*signature*/, int /*input*/) const override { return InputRole::parameter; }
};

}  // namespace ortrain
