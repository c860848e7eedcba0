#include "models/lowering/folding.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/error.h"

namespace ortrain {
namespace {

// Where element `index` of a tensor of shape `to` comes from in one of shape `from` that is broadcast to it.
int64_t broadcast_source(int64_t index, const Shape& to, const Shape& from) {
  int64_t source = 0;
  int64_t stride = 1;
  for (size_t back = 1; back <= from.size(); ++back) {
    const int64_t extent = to[to.size() - back];
    if (from[from.size() - back] != 1) {
      source += index % extent * stride;
      stride *= extent;
    }
    index /= extent;
  }
  return source;
}

void copy_element(const Tensor& from, int64_t source, Tensor& to, int64_t target) {
  const int64_t bytes = size_of(from.dtype());
  std::memcpy(to.data() + target * bytes, from.data() + source * bytes, bytes);
}

void set_saturating(Tensor& tensor, int64_t index, double value) {
  if (tensor.dtype() != DType::i64) {
    tensor.set(index, value);
  } else if (std::abs(value) < 0x1p63) {
    tensor.integers()[index] = static_cast<int64_t>(value);
  } else {
    tensor.integers()[index] = value > 0 ? INT64_MAX : INT64_MIN;
  }
}

Tensor pick_along(const Tensor& x, int axis, const std::vector<int64_t>& sources, double fill) {
  Shape shape = x.shape();
  shape[axis] = std::ssize(sources);
  Tensor result = folded_tensor(shape, x.dtype());
  const int64_t inner = packed_strides(shape)[axis];
  for (int64_t i = 0; i < result.size(); ++i) {
    const int64_t source = sources[i / inner % shape[axis]];
    if (source < 0) {
      set_saturating(result, i, fill);
    } else {
      copy_element(x, (i / inner / shape[axis] * x.shape()[axis] + source) * inner + i % inner, result, i);
    }
  }
  return result;
}

}  // namespace

Tensor folded_tensor(const Shape& shape, DType dtype) {
  if (element_count(shape) > kMaxFoldedElements) {
    fail("it computes a constant of shape {}, and at most {} elements are supported", to_string(shape),
         kMaxFoldedElements);
  }
  return Tensor(shape, dtype);
}

Tensor fold_concat(const Arrays& parts, int axis) {
  Shape shape = parts.front().shape;
  shape[axis] = 0;
  for (const Array& part : parts) shape[axis] += part.shape[axis];
  Tensor result = folded_tensor(shape, parts.front().known->dtype());
  Region box = whole(shape);
  box[axis] = {};
  for (const Array& part : parts) {
    if (part.known->dtype() != result.dtype()) fail("its inputs differ in type");
    box[axis] = {box[axis].end, box[axis].end + part.shape[axis]};
    copy_box(box, part.known->data(), box, result.data(), whole(shape), size_of(result.dtype()));
  }
  return result;
}

Tensor fold_broadcast(const Tensor& x, const Shape& shape) {
  Tensor result = folded_tensor(shape, x.dtype());
  for (int64_t i = 0; i < result.size(); ++i) copy_element(x, broadcast_source(i, shape, x.shape()), result, i);
  return result;
}

Tensor fold_picks(const Tensor& x, const Picks& picks, double fill) {
  Tensor result = x;
  for (const auto& [axis, sources] : picks) result = pick_along(result, axis, sources, fill);
  return result;
}

Tensor fold_formula(const Arrays& operands, const Formula& formula, const Shape& shape, ElementType type) {
  Expression expression;
  std::vector<Scalar> inputs;
  for (int i = 0; i < std::ssize(operands); ++i) inputs.push_back(Scalar::input(expression, i));
  const int last = formula(inputs).term();

  Tensor result = folded_tensor(shape, host_dtype(type));
  std::vector<double> values(expression.terms.size());
  for (int64_t i = 0; i < result.size(); ++i) {
    for (size_t t = 0; t < values.size(); ++t) {
      const Term& term = expression.terms[t];
      if (term.opcode == Opcode::input) {
        const Array& operand = operands[static_cast<size_t>(term.immediate)];
        values[t] = operand.known->at(broadcast_source(i, shape, operand.shape));
      } else {
        const auto [a, b, c] = term.operands;
        values[t] = evaluate(term.opcode, values[a], values[b], values[c], term.immediate);
      }
    }
    set_saturating(result, i, values[last]);
  }
  return result;
}

Tensor fold_reduction(const Tensor& x, Combiner combiner, const std::vector<int>& axes) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Shape shape = x.shape();
  for (const int axis : axes) shape[axis] = 1;
  Tensor result = folded_tensor(shape, x.dtype());
  const double extreme = combiner == Combiner::max ? -kInfinity : kInfinity;
  std::vector<double> totals(result.size(), combiner == Combiner::sum ? 0 : extreme);
  for (int64_t i = 0; i < x.size(); ++i) {
    double& total = totals[broadcast_source(i, x.shape(), shape)];
    if (combiner == Combiner::sum) {
      total += x.at(i);
    } else {
      total = combiner == Combiner::max ? std::max(total, x.at(i)) : std::min(total, x.at(i));
    }
  }
  for (int64_t i = 0; i < result.size(); ++i) set_saturating(result, i, totals[i]);
  return result;
}

}  // namespace ortrain
