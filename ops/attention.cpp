#include "ops/attention.h"

#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

const AxisLinks kByQuery{0, 1, 2, kNoAxis};
const AxisLinks kByKey{0, kNoAxis, 2, kNoAxis};

Shape extents_of(const Signature& signature) {
  const Shape& queries = signature.inputs[0].shape;
  return {queries.begin(), queries.end() - 1};
}

// Of so many products as wide as the keys, and so many as wide as the values.
double flops_of(const Signature& signature, int with_keys, int with_values) {
  const Shape& keys = signature.inputs[1].shape;
  return 2.0 * static_cast<double>(element_count(extents_of(signature))) * static_cast<double>(keys[1]) *
         static_cast<double>(with_keys * keys[3] + with_values * signature.inputs[2].shape[3]);
}

}  // namespace

std::string Attention::describe() const { return text("Attention scale {}", scale); }

std::vector<TensorType> Attention::infer(const std::vector<TensorType>& inputs) const {
  const Shape& q = inputs[0].shape;
  const Shape& k = inputs[1].shape;
  const Shape& v = inputs[2].shape;
  if (q.size() != 4 || v.size() != 4 || k != Shape{q[0], v[1], q[2], q[3]} || v[0] != q[0] || v[2] != q[2] ||
      element_count(k) == 0) {
    fail("queries of {}, keys of {} and values of {} do not go together", to_string(q), to_string(k), to_string(v));
  }
  return {{{q[0], q[1], q[2], v[3]}, inputs[0].dtype}};
}

void Attention::differentiate(GradientBuilder& builder) const {
  const std::vector<ValueId> gradients =
      builder.graph().add_node(std::make_shared<const AttentionGradient>(scale),
                               {builder.input(0), builder.input(1), builder.input(2), builder.gradient()});
  for (int input = 0; input < 3; ++input) builder.give(input, gradients[input]);
}

Domain Attention::domain(const Signature& signature) const {
  return {extents_of(signature), {kByQuery, kByKey, kByKey}, {kByQuery}};
}

double Attention::flops(const Signature& signature) const { return flops_of(signature, 1, 1); }

std::string AttentionGradient::describe() const { return text("AttentionGradient scale {}", scale); }

Domain AttentionGradient::domain(const Signature& signature) const {
  return {extents_of(signature), {kByQuery, kByKey, kByKey, kByQuery}, {kByQuery, kByKey, kByKey}};
}

double AttentionGradient::flops(const Signature& signature) const { return flops_of(signature, 3, 2); }

}  // namespace ortrain
