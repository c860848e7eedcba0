// Any formula applied element by element, with broadcasting.
#pragma once

#include <functional>
#include <optional>

#include "ops/expression.h"
#include "runtime/graph.h"

namespace ortrain {

// Inputs have the rank of `shape`, and along each axis its extent or 1. There may be none. There is one output for
// each result of the expression. Kernels compute in double if any operand is f64, and in float otherwise. They read
// all inputs of an element before they write any of its outputs.
class Elementwise final : public Op {
 public:
  Elementwise(Expression expression, Shape shape, std::vector<DType> dtypes);

  Expression expression;
  Shape shape;
  std::vector<DType> dtypes;  // Of the outputs.

  // The two formulas that other kernels can absorb: a lone activation, and the sum of two inputs.
  std::optional<Activation> as_activation() const;
  bool is_sum() const;

  std::string name() const override { return "Elementwise"; }
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  Domain domain(const Signature& signature) const override { return broadcast_domain(signature, shape); }
  bool may_overwrite(int /*output*/, int /*input*/) const override { return true; }
  Narrowing narrowing() const override { return Narrowing::follows; }
  InputRole role(const Signature& signature, int input) const override;
};

using Scalars = const std::vector<Scalar>&;

// Adds a formula of at least one input, as in: map(graph, {a, b}, [](Scalars x) { return x[0] * x[1] + 1; }).
// Inputs broadcast as in numpy. The result is f64 if all inputs are, and f32 otherwise.
ValueId map(Graph& graph, const std::vector<ValueId>& inputs, const std::function<Scalar(Scalars)>& formula);
// The same with several results, of the given types.
std::vector<ValueId> map_many(Graph& graph, const std::vector<ValueId>& inputs, const std::vector<DType>& dtypes,
                              const std::function<std::vector<Scalar>(Scalars)>& formula);

ValueId add(Graph& graph, ValueId a, ValueId b);
ValueId multiply(Graph& graph, ValueId a, ValueId b);
ValueId scale(Graph& graph, ValueId x, double factor);
ValueId cast(Graph& graph, ValueId x, DType dtype);
ValueId broadcast(Graph& graph, ValueId x, const Shape& shape);
ValueId fill(Graph& graph, const Shape& shape, double value, DType dtype = DType::f32);

// The shape that numpy's broadcasting gives. Throws an Error if there is none.
Shape broadcast_shape(const Shape& a, const Shape& b);

// Appends the backward pass of a loss of one element, and gives the gradient of each source, or kNoValue where the
// loss does not depend on it. `seed`, if given, has the loss's shape and multiplies every gradient.
std::vector<ValueId> differentiate(Graph& graph, ValueId loss, const std::vector<ValueId>& sources,
                                   ValueId seed = kNoValue);

}  // namespace ortrain
