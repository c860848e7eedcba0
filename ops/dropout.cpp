#include "ops/dropout.h"

#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {

std::string Dropout::describe() const { return text("Dropout rate {}", rate); }

std::vector<TensorType> Dropout::infer(const std::vector<TensorType>& inputs) const {
  if (!(rate >= 0 && rate < 1)) fail("the dropout rate {} is not at least 0 and below 1", rate);
  return {inputs[0]};
}

void Dropout::differentiate(GradientBuilder& builder) const {
  builder.give(0, builder.graph().add(*this, {builder.gradient(), builder.input(1)}));
}

Domain Dropout::domain(const Signature& signature) const {
  return broadcast_domain(signature, signature.inputs[0].shape);
}

}  // namespace ortrain
