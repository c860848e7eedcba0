// The narrow copies of weights.
#pragma once

#include "runtime/graph.h"

namespace ortrain {

// Gives each of any number of f32 inputs in a narrow type, in one launch. It does not split.
class Cast final : public Op {
 public:
  explicit Cast(DType dtype) : dtype(dtype) {}

  DType dtype;

  std::string name() const override { return "Cast"; }
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override {
    std::vector<TensorType> outputs = inputs;
    for (TensorType& output : outputs) output.dtype = dtype;
    return outputs;
  }
  Domain domain(const Signature& signature) const override { return whole_domain(signature); }
};

}  // namespace ortrain
