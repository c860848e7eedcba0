#include "models/lowering/folding.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "runtime/error.h"

namespace ortrain {
namespace {

// Goes through the elements of a tensor of shape `to`, and tells where each comes from in one that is broadcast to it.
class BroadcastCursor {
 public:
  BroadcastCursor(const Shape& to, const Shape& from) {
    int64_t stride = 1;
    for (size_t back = 1; back <= from.size(); ++back) {
      const int64_t extent = from[from.size() - back];
      axes_.push_back({to[to.size() - back], extent == 1 ? 0 : stride});
      stride *= extent;
    }
  }

  int64_t next() {
    const int64_t current = source_;
    for (Axis& axis : axes_) {
      source_ += axis.stride;
      if (++axis.position < axis.extent) break;
      source_ -= axis.stride * std::exchange(axis.position, 0);
    }
    return current;
  }

 private:
  struct Axis {
    int64_t extent = 0;
    int64_t stride = 0;
    int64_t position = 0;
  };

  std::vector<Axis> axes_;  // The innermost first.
  int64_t source_ = 0;
};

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
  BroadcastCursor source(shape, x.shape());
  for (int64_t i = 0; i < result.size(); ++i) copy_element(x, source.next(), result, i);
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
  std::vector<BroadcastCursor> sources;
  for (const Array& operand : operands) sources.emplace_back(shape, operand.shape);
  std::vector<double> given(operands.size());
  for (int64_t i = 0; i < result.size(); ++i) {
    for (size_t o = 0; o < given.size(); ++o) given[o] = operands[o].known->at(sources[o].next());
    for (size_t t = 0; t < values.size(); ++t) {
      const Term& term = expression.terms[t];
      if (term.opcode == Opcode::input) {
        values[t] = given[static_cast<size_t>(term.immediate)];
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
  BroadcastCursor target(x.shape(), shape);
  for (int64_t i = 0; i < x.size(); ++i) {
    double& total = totals[target.next()];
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
