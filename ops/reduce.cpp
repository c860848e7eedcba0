#include "ops/reduce.h"

#include <array>

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {

std::string Reduce::describe() const {
  constexpr std::array kNames{"sum", "max", "min"};
  return text("Reduce {} along {}", kNames[static_cast<int>(kind)], to_string(Shape(axes.begin(), axes.end())));
}

std::vector<TensorType> Reduce::infer(const std::vector<TensorType>& inputs) const {
  TensorType result = inputs[0];
  for (int axis : axes) {
    if (axis < 0 || axis >= std::ssize(result.shape))
      fail("a tensor of {} has no axis {}", to_string(result.shape), axis);
    if (result.shape[axis] == 0) fail("it reduces an empty axis of a tensor of {}", to_string(inputs[0].shape));
    result.shape[axis] = 1;
  }
  return {result};
}

void Reduce::differentiate(GradientBuilder& builder) const {
  Graph& graph = builder.graph();
  const ValueId x = builder.input(0);
  if (kind == Combiner::sum) {
    builder.give(0, broadcast(graph, builder.gradient(), graph.shape(x)));
    return;
  }
  const ValueId hits = map(graph, {x, builder.output()}, [](Scalars v) { return equal(v[0], v[1]); });
  const ValueId ties = reduce(graph, hits, Combiner::sum, axes);
  builder.give(0, map(graph, {hits, ties, builder.gradient()}, [](Scalars v) { return v[0] * v[2] / v[1]; }));
}

Domain Reduce::domain(const Signature& signature) const {
  return broadcast_domain(signature, signature.inputs[0].shape);
}

ValueId reduce(Graph& graph, ValueId x, Combiner kind, const std::vector<int>& axes) {
  const Shape shape = graph.shape(x);
  std::vector<int> longer = axes;
  std::erase_if(longer, [&](int axis) { return axis >= 0 && axis < std::ssize(shape) && shape[axis] == 1; });
  return longer.empty() ? x : graph.add(Reduce(kind, longer), {x});
}

ValueId mean(Graph& graph, ValueId x, const std::vector<int>& axes) {
  const ValueId sum = reduce(graph, x, Combiner::sum, axes);
  const auto kept = static_cast<double>(element_count(graph.shape(sum)));
  return sum == x ? x : scale(graph, sum, kept / static_cast<double>(element_count(graph.shape(x))));
}

ValueId log_sum_exp(Graph& graph, ValueId x, const std::vector<int>& axes) {
  // Any shift gives the same result, so no gradient goes through it.
  const ValueId peak = reduce(graph, x, Combiner::max, axes);
  const auto shift = [](Scalar highest) { return highest.apply(Opcode::stop_gradient); };
  const ValueId powers = map(graph, {x, peak}, [&](Scalars v) { return (v[0] - shift(v[1])).apply(Opcode::exp); });
  const ValueId sum = reduce(graph, powers, Combiner::sum, axes);
  return map(graph, {sum, peak}, [&](Scalars v) { return v[0].apply(Opcode::log) + shift(v[1]); });
}

ValueId sum_to(Graph& graph, ValueId x, const Shape& shape) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) axes.push_back(axis);
  }
  return reduce(graph, x, Combiner::sum, axes);
}

ValueId sum_all(Graph& graph, ValueId x) {
  return reshape(graph, sum_to(graph, x, Shape(graph.shape(x).size(), 1)), {});
}

}  // namespace ortrain
