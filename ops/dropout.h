// Dropout that draws the same mask however the tensor is split.
#pragma once

#include "runtime/graph.h"

namespace ortrain {

// Inputs: x, and the step's key, an i64 scalar. The element with index i in the unsplit tensor is multiplied by
// dropout_factor(subkey(key, salt), i, rate). The gradient is the same op.
class Dropout final : public Op {
 public:
  Dropout(float rate, uint64_t salt) : rate(rate), salt(salt) {}

  float rate;
  uint64_t salt;  // Tells the layers of a model apart.

  std::string name() const override { return "Dropout"; }
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  Domain domain(const Signature& signature) const override;
  bool depends_on_position() const override { return true; }
  bool may_overwrite(int /*output*/, int input) const override { return input == 0; }
  Narrowing narrowing() const override { return Narrowing::follows; }
};

}  // namespace ortrain
