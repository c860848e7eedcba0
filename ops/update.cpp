#include "ops/update.h"

#include "runtime/error.h"

namespace ortrain {

std::vector<TensorType> Update::infer(const std::vector<TensorType>& inputs) const {
  check(std::ssize(inputs) > kScalars && (inputs.size() - kScalars) % inputs_per_weight() == 0, "Update got {} inputs",
        inputs.size());
  std::vector<TensorType> outputs;
  for (size_t gradient = kScalars; gradient < inputs.size(); gradient += inputs_per_weight()) {
    for (int i = 1; i < inputs_per_weight(); ++i) {
      check(inputs[gradient + i] == inputs[gradient], "a weight, its gradient and its slots differ in type");
      outputs.push_back(inputs[gradient + i]);
    }
  }
  return outputs;
}

Domain Update::domain(const Signature& signature) const {
  if (std::ssize(signature.outputs) > outputs_per_weight()) return whole_domain(signature);
  Domain domain = broadcast_domain(signature, signature.outputs[0].shape);
  for (int i = 0; i < kScalars; ++i) domain.inputs[i].assign(signature.inputs[i].shape.size(), kNoAxis);
  return domain;
}

bool Update::may_overwrite(int output, int input) const {
  return input == kScalars + output / outputs_per_weight() * inputs_per_weight() + 1 + output % outputs_per_weight();
}

}  // namespace ortrain
