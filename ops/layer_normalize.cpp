#include "ops/layer_normalize.h"

#include "ops/window.h"
#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {

std::string LayerNormalize::describe() const {
  return text("LayerNormalize epsilon {}{}", epsilon, centred ? "" : ", not centred");
}

std::vector<TensorType> LayerNormalize::infer(const std::vector<TensorType>& inputs) const {
  const Shape& x = inputs[0].shape;
  if (x.size() < 2 || inputs[1].shape != Shape{x.back()} || inputs[2].shape != Shape{x.back()}) {
    fail("a scale of {} and a bias of {} do not suit a tensor of {}", to_string(inputs[1].shape),
         to_string(inputs[2].shape), to_string(x));
  }
  return {inputs[0]};
}

void LayerNormalize::differentiate(GradientBuilder& builder) const {
  const std::vector<ValueId> gradients = builder.graph().add_node(
      std::make_shared<const LayerNormalizeGradient>(*this), {builder.input(0), builder.input(1), builder.gradient()});
  for (int input = 0; input < 3; ++input) builder.give(input, gradients[input]);
}

Domain LayerNormalize::domain(const Signature& signature) const {
  const Shape& x = signature.inputs[0].shape;
  Domain domain{.extents = {x.begin(), x.end() - 1}};
  for (const TensorType& type : signature.inputs) domain.inputs.push_back(activation_links(type.shape.size()));
  for (const TensorType& type : signature.outputs) domain.outputs.push_back(activation_links(type.shape.size()));
  return domain;
}

InputRole LayerNormalize::role(const Signature& signature, int input) const {
  return signature.inputs[input].shape.size() == 1 ? InputRole::parameter : InputRole::activation;
}

}  // namespace ortrain
