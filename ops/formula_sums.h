// Formulas that are summed as they are computed: losses, metrics, and the gradients of gates.
#pragma once

#include "ops/convolution.h"
#include "ops/elementwise.h"

namespace ortrain {

// Inputs are those of an Elementwise on [N, ..., C], and none is f64. Each result of the expression is summed over all
// but the channels, or over the spatial axes alone, into an f32 output. Fusion makes it, after differentiation.
class FormulaSums final : public Op {
 public:
  FormulaSums(Expression expression, Shape shape, Statistics statistics)
      : expression(std::move(expression)), shape(std::move(shape)), statistics(statistics) {}

  Expression expression;
  Shape shape;
  Statistics statistics;

  // The extents of the part that a kernel is asked for. Some input has all of `shape`.
  static Shape part_shape(const KernelRequest& request) {
    Shape extents = request.outputs[0].shape();
    for (const Operand& input : request.inputs) extents = broadcast_shape(extents, input.shape());
    return extents;
  }

  std::string name() const override { return "FormulaSums"; }
  std::string describe() const override { return "FormulaSums {" + expression.to_string() + "}"; }
  std::vector<TensorType> infer(const std::vector<TensorType>& /*inputs*/) const override {
    return {expression.results.size(), TensorType{statistics_shape(statistics, shape)}};
  }
  Domain domain(const Signature& signature) const override { return broadcast_domain(signature, shape); }
};

}  // namespace ortrain
