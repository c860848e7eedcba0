#include "models/lowering/array.h"

#include <algorithm>
#include <numeric>

#include "models/lowering/folding.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// Floating-point results larger than this are cheaper to compute on the devices than to carry as constants.
constexpr int64_t kMaxBroadcastConstant = int64_t{1} << 20;

bool all_known(const Arrays& arrays) {
  return std::ranges::all_of(arrays, [](const Array& x) { return x.known != nullptr; });
}

bool should_fold(const Arrays& operands, const Shape& shape, ElementType type) {
  return all_known(operands) && (!is_floating(type) || element_count(shape) <= kMaxBroadcastConstant);
}

void require_rank(const Shape& shape) {
  if (shape.size() > kMaxRank) fail("its result has {} axes, and at most {} are supported", shape.size(), kMaxRank);
}

// Empty arrays are always known, so that no op has to deal with them.
Array empty_array(const Shape& shape, ElementType type) { return known_array(Tensor(shape, host_dtype(type)), type); }

AxisOrder without_unit_axes(AxisOrder order, const Shape& shape) {
  std::erase_if(order, [&](int axis) { return shape[axis] == 1; });
  return order;
}

// The order that moves the fewest elements: that of the largest operand in the graph.
AxisOrder common_order(const Arrays& operands) {
  const auto weight = [](const Array& x) { return x.known ? 0 : x.size(); };
  return std::ranges::max_element(operands, {}, weight)->order;
}

std::vector<int> stored_axes(const Array& x, std::vector<int> axes) {
  const std::vector<int> place = inverse_permutation(x.order);
  for (int& axis : axes) axis = place[axis];
  std::ranges::sort(axes);
  return axes;
}

// Axes of extent 1 can stand anywhere. They go where the value has them, or else beside their ONNX neighbours.
AxisOrder with_unit_axes(const AxisOrder& order, const Shape& shape, const Shape& value_shape) {
  AxisOrder usual = channels_last_order(shape.size());
  if (without_unit_axes(usual, shape) == order && permuted(shape, usual) == value_shape) return usual;
  AxisOrder result = order;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) result.insert(axis == 0 ? result.begin() : std::ranges::find(result, axis - 1) + 1, axis);
  }
  return result;
}

}  // namespace

AxisOrder plain_order(size_t rank) { return axes_from(0, static_cast<int>(rank)); }

AxisOrder channels_last_order(size_t rank) {
  AxisOrder order = plain_order(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

std::vector<int> axes_from(int first, int rank) {
  std::vector<int> axes(std::max(rank - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

int Array::axis(int64_t index) const {
  if (index < -rank() || index >= rank()) fail("a tensor of shape {} has no axis {}", to_string(shape), index);
  return static_cast<int>(index < 0 ? index + rank() : index);
}

Array known_array(Tensor elements, ElementType type) { return known_array(onnx_tensor(std::move(elements), type)); }

Array known_array(const OnnxTensor& tensor) {
  require_rank(tensor.shape);
  return {
      .shape = tensor.shape, .type = tensor.type, .known = tensor.elements, .order = plain_order(tensor.shape.size())};
}

Array integer_array(const std::vector<int64_t>& elements) {
  Tensor tensor({std::ssize(elements)}, DType::i64);
  std::ranges::copy(elements, tensor.integers().begin());
  return known_array(std::move(tensor), ElementType::int64);
}

Array scalar_array(double value, ElementType type) { return known_array(Tensor::filled({}, value, DType::f64), type); }

Array graph_array(const Graph& graph, ValueId id, AxisOrder order, ElementType type) {
  return {.shape = permuted(graph.shape(id), inverse_permutation(order)),
          .type = type,
          .id = id,
          .order = std::move(order)};
}

bool is_stored_as(const Array& x, const AxisOrder& order) {
  return without_unit_axes(x.order, x.shape) == without_unit_axes(order, x.shape);
}

ValueId stored(Graph& graph, const Array& x, const AxisOrder& order) {
  if (x.size() == 0) fail("it is given an empty tensor, of shape {}", to_string(x.shape));
  if (x.known) return graph.add_constant(x.known->converted(DType::f32).transposed(order));
  if (is_stored_as(x, order)) return reshape(graph, x.id, permuted(x.shape, order));
  const std::vector<int> place = inverse_permutation(x.order);
  std::vector<int> permutation;
  for (const int axis : order) permutation.push_back(place[axis]);
  return transpose(graph, stored(graph, x, x.order), permutation);
}

ValueId channels_last(Graph& graph, const Array& x) { return stored(graph, x, channels_last_order(x.rank())); }

std::vector<AxisGroup> reshape_groups(const Shape& from, const Shape& to) {
  const std::vector<int> sources = without_unit_axes(plain_order(from.size()), from);
  const std::vector<int> targets = without_unit_axes(plain_order(to.size()), to);
  std::vector<AxisGroup> groups;
  auto target = targets.begin();
  int64_t taken = 1;
  int64_t given = 1;
  for (auto source = sources.begin(); source != sources.end() || target != targets.end();) {
    if (taken == given) groups.emplace_back();
    if (taken <= given) {
      taken *= from[*source];
      groups.back().from.push_back(*source++);
    } else {
      given *= to[*target];
      groups.back().to.push_back(*target++);
    }
  }
  return groups;
}

Array reshaped(Graph& graph, const Array& x, const Shape& shape) {
  if (shape == x.shape) return x;
  require_rank(shape);
  if (element_count(shape) != x.size()) fail("cannot reshape {} to {}", to_string(x.shape), to_string(shape));
  if (x.known) {
    Tensor elements = *x.known;
    elements.reshape(shape);
    return known_array(std::move(elements), x.type);
  }
  if (x.reshaped_from) return reshaped(graph, *x.reshaped_from, shape);

  // Each group stays where its outermost axis is in memory, so elements move only if a group's axes lie apart.
  std::vector<AxisGroup> groups = reshape_groups(x.shape, shape);
  std::ranges::sort(groups, {}, [&](const AxisGroup& group) { return stored_axes(x, group.from).front(); });
  AxisOrder before;
  AxisOrder after;
  for (const AxisGroup& group : groups) {
    before.insert(before.end(), group.from.begin(), group.from.end());
    after.insert(after.end(), group.to.begin(), group.to.end());
  }
  before = with_unit_axes(before, x.shape, {});
  const ValueId id = is_stored_as(x, before) ? x.id : stored(graph, x, before);
  return {.shape = shape,
          .type = x.type,
          .id = id,
          .order = with_unit_axes(after, shape, graph.shape(id)),
          .reshaped_from = std::make_shared<const Array>(x)};
}

Array with_rank(Graph& graph, const Array& x, int rank) {
  Shape shape = x.shape;
  shape.insert(shape.begin(), std::max(rank - x.rank(), 0), 1);
  return reshaped(graph, x, shape);
}

Array transposed(const Array& x, const std::vector<int>& permutation) {
  if (!std::ranges::is_permutation(permutation, plain_order(x.rank()))) {
    fail("its permutation does not suit a tensor of shape {}", to_string(x.shape));
  }
  if (x.known) return known_array(x.known->transposed(permutation), x.type);
  Array result{.shape = permuted(x.shape, permutation), .type = x.type, .id = x.id};
  const std::vector<int> destination = inverse_permutation(permutation);
  for (const int axis : x.order) result.order.push_back(destination[axis]);
  return result;
}

Array concatenated(Graph& graph, const Arrays& parts, int axis) {
  Arrays filled;
  std::ranges::copy_if(parts, std::back_inserter(filled), [](const Array& part) { return part.size() > 0; });
  if (filled.empty()) return parts.front();
  for (const Array& part : filled) {
    Shape expected = filled.front().shape;
    if (part.rank() == std::ssize(expected) && axis < part.rank()) expected[axis] = part.shape[axis];
    if (part.shape != expected || axis >= part.rank()) {
      fail("cannot join {} and {} along axis {}", to_string(filled.front().shape), to_string(part.shape), axis);
    }
  }
  if (all_known(filled)) return known_array(fold_concat(filled, axis), filled.front().type);
  // Joining single channels gives a free choice, and convolutions will want them last.
  const AxisOrder usual = channels_last_order(filled.front().rank());
  const bool suits_all = std::ranges::all_of(filled, [&](const Array& x) { return x.known || is_stored_as(x, usual); });
  const AxisOrder order = axis == 1 && suits_all ? usual : common_order(filled);
  std::vector<ValueId> ids;
  for (const Array& part : filled) ids.push_back(stored(graph, part, order));
  return graph_array(graph, concat(graph, ids, inverse_permutation(order)[axis]), order, filled.front().type);
}

Array expanded(Graph& graph, const Array& x, const Shape& shape) {
  const Shape result = broadcast_shape(x.shape, shape);
  require_rank(result);
  if (element_count(result) == 0) return empty_array(result, x.type);
  Array source = with_rank(graph, x, static_cast<int>(result.size()));
  if (source.shape == result) return source;
  if (should_fold({x}, result, x.type)) return known_array(fold_broadcast(*source.known, result), x.type);
  const AxisOrder usual = channels_last_order(result.size());
  const bool is_image = source.rank() > 3 && source.size() == source.shape[0] * source.shape[1];
  const AxisOrder order = is_image ? usual : source.order;
  return graph_array(graph, broadcast(graph, stored(graph, source, order), permuted(result, order)), order, x.type);
}

Array resampled(Graph& graph, const Array& x, const Resample::Maps& maps, float fill) {
  Resample::Maps in_order;
  for (const int axis : x.order) in_order.push_back(maps[axis]);
  return graph_array(graph, resample(graph, stored(graph, x, x.order), in_order, fill), x.order, x.type);
}

Array picked(Graph& graph, const Array& x, const Picks& picks, double fill) {
  Shape shape = x.shape;
  for (const auto& [axis, sources] : picks) shape[axis] = std::ssize(sources);
  if (element_count(shape) == 0) return empty_array(shape, x.type);
  if (x.known) return known_array(fold_picks(*x.known, picks, fill), x.type);
  Resample::Maps maps(x.rank());
  for (const auto& [axis, sources] : picks) {
    maps[axis] = std::make_shared<const AxisMap>(AxisMap::picking(x.shape[axis], sources));
  }
  return resampled(graph, x, maps, static_cast<float>(fill));
}

std::vector<int64_t> positions(int64_t first, int64_t count, int64_t step) {
  if (count < 0 || count > kMaxResampledExtent) {
    fail("its result would have an extent of {}, and 0 to {} are supported", count, kMaxResampledExtent);
  }
  std::vector<int64_t> result(count);
  for (int64_t i = 0; i < count; ++i) result[i] = first + i * step;
  return result;
}

Array mapped(Graph& graph, const Arrays& operands, const Formula& formula) {
  return mapped(graph, operands, formula, operands.front().type);
}

Array mapped(Graph& graph, const Arrays& operands, const Formula& formula, ElementType type) {
  Shape shape;
  for (const Array& operand : operands) shape = broadcast_shape(shape, operand.shape);
  if (element_count(shape) == 0) return empty_array(shape, type);
  if (should_fold(operands, shape, type)) return known_array(fold_formula(operands, formula, shape, type), type);

  const auto is_literal = [](const Array& x) { return x.known && x.size() == 1; };
  Arrays tensors;
  for (const Array& operand : operands) {
    if (!is_literal(operand)) tensors.push_back(with_rank(graph, operand, static_cast<int>(shape.size())));
  }
  const auto with_literals = [&](Scalars inputs) {
    std::vector<Scalar> all;
    auto next = inputs.begin();
    for (const Array& x : operands) all.push_back(is_literal(x) ? inputs[0].constant(x.known->at(0)) : *next++);
    return formula(all);
  };
  const AxisOrder order = common_order(tensors);
  // A function of one tensor does not care what shape the value has.
  if (tensors.size() == 1 && !tensors[0].known) {
    return {.shape = shape, .type = type, .id = map(graph, {tensors[0].id}, with_literals), .order = order};
  }
  std::vector<ValueId> ids;
  for (const Array& tensor : tensors) ids.push_back(stored(graph, tensor, order));
  return graph_array(graph, map(graph, ids, with_literals), order, type);
}

Array reduced(Graph& graph, const Array& x, Combiner combiner, const std::vector<int>& axes) {
  if (x.known) return known_array(fold_reduction(*x.known, combiner, axes), x.type);
  return graph_array(graph, reduce(graph, stored(graph, x, x.order), combiner, stored_axes(x, axes)), x.order, x.type);
}

Array averaged(Graph& graph, const Array& x, const std::vector<int>& axes) {
  double count = 1;
  for (const int axis : axes) count *= static_cast<double>(x.shape[axis]);
  return mapped(graph, {reduced(graph, x, Combiner::sum, axes)}, [&](Scalars sum) { return sum[0] / count; });
}

}  // namespace ortrain
