#include "ops/movement.h"

#include <algorithm>
#include <numeric>

#include "ops/elementwise.h"
#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

void require_axis(int axis, const Shape& shape) {
  if (axis < 0 || axis >= std::ssize(shape)) fail("a tensor of {} has no axis {}", to_string(shape), axis);
}

void require_permutation(const std::vector<int>& permutation, const Shape& shape) {
  if (!std::ranges::is_permutation(permutation, broadcast_links(shape, shape))) {
    fail("{} is no order of the axes of a tensor of {}", to_string(Shape(permutation.begin(), permutation.end())),
         to_string(shape));
  }
}

}  // namespace

std::vector<TensorType> Reshape::infer(const std::vector<TensorType>& inputs) const {
  if (element_count(shape) != element_count(inputs[0].shape)) {
    fail("a tensor of {} cannot be reshaped to {}", to_string(inputs[0].shape), to_string(shape));
  }
  return {{shape, inputs[0].dtype}};
}

void Reshape::differentiate(GradientBuilder& builder) const {
  builder.give(0, reshape(builder.graph(), builder.gradient(), builder.graph().shape(builder.input(0))));
}

// Two axes that have equally many elements in the axes before them start a group. Cutting both at the same fraction
// cuts the same elements, which works for as many fractions as their extents' greatest common divisor.
Domain Reshape::domain(const Signature& signature) const {
  const Shape& from = signature.inputs[0].shape;
  Domain domain = whole_domain(signature);
  if (element_count(from) == 0) return domain;
  int64_t before_from = 1;
  int64_t before_to = 1;
  for (size_t i = 0, o = 0; i < from.size() && o < shape.size();) {
    if (from[i] == 1 || before_from < before_to) {
      before_from *= from[i++];
    } else if (shape[o] == 1 || before_to < before_from) {
      before_to *= shape[o++];
    } else {
      domain.inputs[0][i] = domain.outputs[0][o] = static_cast<int>(domain.extents.size());
      domain.extents.push_back(std::gcd(from[i], shape[o]));
      before_from *= from[i++];
      before_to *= shape[o++];
    }
  }
  return domain;
}

std::string Transpose::describe() const {
  return "Transpose " + to_string(Shape(permutation.begin(), permutation.end()));
}

std::vector<TensorType> Transpose::infer(const std::vector<TensorType>& inputs) const {
  require_permutation(permutation, inputs[0].shape);
  return {{permuted(inputs[0].shape, permutation), inputs[0].dtype}};
}

void Transpose::differentiate(GradientBuilder& builder) const {
  builder.give(0, transpose(builder.graph(), builder.gradient(), inverse_permutation(permutation)));
}

Domain Transpose::domain(const Signature& signature) const {
  const Shape& result = signature.outputs[0].shape;
  return {result, {inverse_permutation(permutation)}, {broadcast_links(result, result)}};
}

std::string Concat::describe() const { return text("Concat along {}", axis); }

std::vector<TensorType> Concat::infer(const std::vector<TensorType>& inputs) const {
  TensorType result = inputs.at(0);
  require_axis(axis, result.shape);
  result.shape[axis] = 0;
  for (const TensorType& input : inputs) {
    Shape others = input.shape;
    if (others.size() == result.shape.size()) others[axis] = result.shape[axis];
    if (others != result.shape) {
      fail("tensors of {} and {} cannot be joined along axis {}", to_string(inputs[0].shape), to_string(input.shape),
           axis);
    }
    result.shape[axis] += input.shape[axis];
  }
  return {result};
}

void Concat::differentiate(GradientBuilder& builder) const {
  Graph& graph = builder.graph();
  Shape extents;
  for (int i = 0; i < builder.input_count(); ++i) extents.push_back(graph.shape(builder.input(i))[axis]);
  const std::vector<ValueId> parts = graph.add_node(std::make_shared<const Split>(axis, extents), {builder.gradient()});
  for (int i = 0; i < builder.input_count(); ++i) builder.give(i, parts[i]);
}

Domain Concat::domain(const Signature& signature) const {
  const Shape& result = signature.outputs[0].shape;
  const AxisLinks links = broadcast_links(result, result);
  return {result, std::vector(signature.inputs.size(), links), {links}};
}

Region Concat::reads(const Signature& signature, const Domain& /*domain*/, int input, const Region& part) const {
  int64_t start = 0;
  for (int i = 0; i < input; ++i) start += signature.inputs[i].shape[axis];
  Region region = part;
  region[axis] =
      intersect({part[axis].begin - start, part[axis].end - start}, {0, signature.inputs[input].shape[axis]});
  if (region[axis].empty()) region[axis] = {};
  return region;
}

std::string Split::describe() const { return text("Split along {} into {}", axis, to_string(extents)); }

std::vector<TensorType> Split::infer(const std::vector<TensorType>& inputs) const {
  require_axis(axis, inputs[0].shape);
  if (std::accumulate(extents.begin(), extents.end(), int64_t{0}) != inputs[0].shape[axis]) {
    fail("an axis of {} cannot be split into {}", inputs[0].shape[axis], to_string(extents));
  }
  std::vector<TensorType> outputs(extents.size(), inputs[0]);
  for (size_t i = 0; i < extents.size(); ++i) outputs[i].shape[axis] = extents[i];
  return outputs;
}

void Split::differentiate(GradientBuilder& builder) const {
  Graph& graph = builder.graph();
  std::vector<ValueId> parts;
  for (int i = 0; i < std::ssize(extents); ++i) {
    const ValueId output = builder.output(i);
    const ValueId given = builder.gradient(i);
    parts.push_back(given != kNoValue ? given : fill(graph, graph.shape(output), 0, graph.dtype(output)));
  }
  builder.give(0, concat(graph, parts, axis));
}

Domain Split::domain(const Signature& signature) const {
  Shape others = signature.inputs[0].shape;
  AxisLinks links = broadcast_links(others, others);
  links[axis] = kNoAxis;
  others[axis] = 1;
  return {others, {links}, std::vector(extents.size(), links)};
}

ValueId reshape(Graph& graph, ValueId x, const Shape& shape) {
  return graph.shape(x) == shape ? x : graph.add(Reshape(shape), {x});
}

ValueId transpose(Graph& graph, ValueId x, const std::vector<int>& permutation) {
  const Shape shape = graph.shape(x);
  require_permutation(permutation, shape);
  std::vector<int> longer = permutation;
  std::erase_if(longer, [&](int axis) { return shape[axis] == 1; });
  if (std::ranges::is_sorted(longer)) return reshape(graph, x, permuted(shape, permutation));
  return graph.add(Transpose(permutation), {x});
}

ValueId concat(Graph& graph, const std::vector<ValueId>& inputs, int axis) {
  return inputs.size() == 1 ? inputs[0] : graph.add(Concat(axis), inputs);
}

}  // namespace ortrain
