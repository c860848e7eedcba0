// Sums, maxima and minima along axes, and what is composed of them.
#pragma once

#include "runtime/graph.h"

namespace ortrain {

// Reduced axes stay, with extent 1. The input is f32 or f64, or narrower on a device that can. Long sums must not
// drift: kernels add in double, or pairwise. Tied extremes share the gradient equally.
class Reduce final : public Op {
 public:
  Reduce(Combiner kind, std::vector<int> axes) : kind(kind), axes(std::move(axes)) {}

  Combiner kind;
  std::vector<int> axes;

  std::string name() const override { return "Reduce"; }
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  Domain domain(const Signature& signature) const override;
  Combiner combiner() const override { return kind; }
};

// These keep the reduced axes, and add no node where there is nothing to reduce.
ValueId reduce(Graph& graph, ValueId x, Combiner kind, const std::vector<int>& axes);
ValueId mean(Graph& graph, ValueId x, const std::vector<int>& axes);
ValueId log_sum_exp(Graph& graph, ValueId x, const std::vector<int>& axes);
// Sums along the axes where `shape`, of the same rank, has extent 1: the gradient of a broadcast.
ValueId sum_to(Graph& graph, ValueId x, const Shape& shape);
// A scalar.
ValueId sum_all(Graph& graph, ValueId x);

}  // namespace ortrain
