#include <algorithm>
#include <cmath>

#include "models/lowering/folding.h"
#include "models/lowering/operators/operators.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

Arrays constant(Call& call) {
  const OnnxNode& node = call.node;
  if (node.has("value_float")) return {scalar_array(node.real("value_float", 0))};
  if (node.has("value_int")) return {reshaped(call.graph, integer_array({node.integer("value_int")}), {})};
  if (node.has("value_ints")) return {integer_array(node.integers("value_ints"))};
  if (node.has("value_floats")) {
    const std::vector<float> values = node.reals("value_floats");
    return {known_array(Tensor({std::ssize(values)}, values), ElementType::float32)};
  }
  return {known_array(node.tensor("value"))};
}

Arrays constant_of_shape(Call& call) {
  const Array value = call.node.has("value") ? known_array(call.node.tensor("value")) : scalar_array(0);
  return {expanded(call.graph, reshaped(call.graph, value, {}), call.integers(0))};
}

Arrays shape(Call& call) {
  const Shape& extents = call.input(0).shape;
  const int64_t rank = std::ssize(extents);
  const auto bound = [&](const char* attribute, int64_t otherwise) {
    const int64_t index = call.node.integer(attribute, otherwise);
    return extents.begin() + std::clamp<int64_t>(index < 0 ? index + rank : index, 0, rank);
  };
  return {integer_array({bound("start", 0), std::max(bound("start", 0), bound("end", rank))})};
}

Arrays range(Call& call) {
  const double start = call.number(0);
  const double step = call.number(2);
  const double count = std::ceil((call.number(1) - start) / step);
  if (!(count <= kMaxFoldedElements)) fail("it counts from {} to {} in steps of {}", start, call.number(1), step);
  const Array steps = integer_array(positions(0, static_cast<int64_t>(std::max(count, 0.0))));
  const ElementType type = call.input(0).type;
  return {known_array(fold_formula({steps}, [&](Scalars i) { return start + i[0] * step; }, steps.shape, type), type)};
}

Arrays branch(Call& call) {
  return call.lowering.lower_branch(call.node.graph(call.number(0) != 0 ? "then_branch" : "else_branch"));
}

}  // namespace

OperatorFamily shape_operators() {
  return {"Constants and shapes",
          "nothing: they are computed at import",
          {{"Constant", constant},
           {"ConstantOfShape", constant_of_shape},
           {"If", branch, "Known condition."},
           {"Range", range},
           {"Shape", shape},
           {"Size",
            [](Call& call) -> Arrays { return {reshaped(call.graph, integer_array({call.input(0).size()}), {})}; }}}};
}

}  // namespace ortrain
