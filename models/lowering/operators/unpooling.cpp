// Unpooling by a MaxPool's indices, as MaxUnpool and as the ScatterND that PyTorch's dynamo exporter writes.
#include <algorithm>

#include "models/lowering/operators/operators.h"
#include "ops/max_pool.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

using Kind = PoolIndices::Kind;

// Places in a window are numbered, and the numbers must be exact in half precision.
constexpr int64_t kMaxWindowElements = 256;

bool holds_only(const std::vector<int64_t>& values, int64_t wanted) {
  return std::ranges::count(values, wanted) == std::ssize(values);
}

// Whether the array is, for each sample and channel of the image, the index of its first pixel.
bool holds_plane_starts(const Array& starts, const Array& image) {
  const int64_t planes = image.shape[0] * image.shape[1];
  if (!starts.known || starts.size() != planes) return false;
  for (int64_t i = 0; i < planes; ++i) {
    const int64_t first = i * (image.size() / planes);
    if (starts.known->at(i) != static_cast<double>(first)) return false;
  }
  return true;
}

// What the node makes of the indices in its first input.
Kind kind_after(const Call& call, const PoolIndices& indices) {
  const OnnxNode& node = call.node;
  if (node.is_any_of({"Identity", "Cast", "Reshape", "Unsqueeze", "Concat"})) return indices.kind;
  // PyTorch counts within each plane, so its exporter subtracts where the plane starts, and adds that again.
  if (node.type == "Slice" && indices.kind == Kind::in_tensor &&
      holds_only(indices.pool->integers("kernel_shape"), 1) && holds_only(call.integers(1, "starts"), 0) &&
      holds_only(call.integers(2, "ends"), 1)) {
    return Kind::start_of_plane;
  }
  const auto other = call.lowering.pool_indices.find(node.input(1));
  if (node.type == "Sub" && indices.kind == Kind::in_tensor && other != call.lowering.pool_indices.end() &&
      other->second.kind == Kind::start_of_plane && other->second.pool->input(0) == indices.pool->input(0)) {
    return Kind::in_plane;
  }
  if (node.type != "Add" || indices.kind != Kind::in_plane) fail("a pool's indices serve only for unpooling");
  if (!holds_plane_starts(call.input(1), call.lowering.value(indices.pool->input(0)))) {
    fail("it offsets a pool's indices for the batch and size that the model was exported at");
  }
  return Kind::in_tensor;
}

}  // namespace

void follow_pool_indices(Call& call) {
  const OnnxNode& node = call.node;
  auto& followed = call.lowering.pool_indices;
  if (node.type == "MaxPool" && node.outputs.size() > 1 && !node.outputs[1].empty())
    followed[node.outputs[1]] = {&node};
  for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
    if (!reads_elements(node, slot) || !followed.contains(node.inputs[slot]) || node.outputs.empty()) continue;
    const PoolIndices indices = followed.at(node.inputs[slot]);
    if (slot == 1 && node.is_any_of({"MaxUnpool", "ScatterND"}) && indices.kind == Kind::in_tensor) return;
    if (slot != 0 || (node.type == "Concat" && node.inputs.size() > 1))
      fail("a pool's indices serve only for unpooling");
    followed[node.outputs.front()] = {indices.pool, kind_after(call, indices)};
    return;
  }
}

Array unpooled(Call& call, const Array& values, const OnnxNode& pool) {
  Graph& graph = call.graph;
  const Array& x = call.lowering.value(pool.input(0));
  const Array& maxima = call.lowering.value(pool.outputs.front());
  const Shape sizes = pool.integers("kernel_shape");
  if (pool.integers("strides", Shape(sizes.size(), 1)) != sizes || !holds_only(pool.integers("pads"), 0) ||
      !holds_only(pool.integers("dilations"), 1) || pool.word("auto_pad", "").starts_with("SAME") ||
      pool.integer("storage_order", 0) != 0 || element_count(sizes) > kMaxWindowElements) {
    fail("it unpools by '{}', whose windows must lie side by side, unpadded, with up to {} elements", pool.label(),
         kMaxWindowElements);
  }
  Picks windows;
  Window window;
  for (int axis = 2; axis < x.rank(); ++axis) {
    windows[axis] = positions(0, x.shape[axis]);
    for (int64_t& source : windows[axis])
      source = source / sizes[axis - 2] < maxima.shape[axis] ? source / sizes[axis - 2] : -1;
    window.push_back({sizes[axis - 2], sizes[axis - 2], 1, 0});
  }
  // Of equal maxima the first counts, so each gets a rank that falls along the window.
  Arrays operands{x, picked(graph, maxima, windows)};
  int64_t step = element_count(sizes);
  for (int axis = 2; axis < x.rank(); ++axis) {
    step /= sizes[axis - 2];
    std::vector<int64_t> places = positions(0, x.shape[axis]);
    for (int64_t& place : places) place = place % sizes[axis - 2] * step;
    Shape line(x.rank(), 1);
    line[axis] = x.shape[axis];
    operands.push_back(reshaped(graph, integer_array(places), line));
  }
  const Array ranks = mapped(graph, operands, [](Scalars v) {
    Scalar rank = v[0].constant(kMaxWindowElements);
    for (size_t i = 2; i < v.size(); ++i) rank = rank - v[i];
    return (equal(v[0], v[1]) * rank).apply(Opcode::stop_gradient);
  });
  const ValueId best =
      graph.add(MaxPool(window, Shape(maxima.shape.begin() + 2, maxima.shape.end())), {channels_last(graph, ranks)});
  const Array winners = picked(graph, graph_array(graph, best, channels_last_order(x.rank())), windows, -1);
  return mapped(graph, {picked(graph, reshaped(graph, values, maxima.shape), windows), ranks, winners},
                [](Scalars v) { return equal(v[1], v[2]).select(v[0], v[0].constant(0)); });
}

Arrays max_unpool(Call& call) {
  const auto found = call.lowering.pool_indices.find(call.node.input(1));
  if (found == call.lowering.pool_indices.end()) fail("its indices must be those of a MaxPool");
  const OnnxNode& pool = *found->second.pool;
  const Array result = unpooled(call, call.input(0), pool);
  Shape shape = call.input(0).shape;
  const Shape sizes = pool.integers("kernel_shape");
  if (shape.size() != result.shape.size() || call.node.integers("kernel_shape") != sizes)
    fail("its window must be that of '{}'", pool.label());
  for (size_t i = 0; i < sizes.size(); ++i) shape[i + 2] *= sizes[i];
  if (call.has(2)) shape = call.integers(2);
  if (shape != result.shape) fail("its result must have the shape of its pool's input, {}", to_string(result.shape));
  return {result};
}

}  // namespace ortrain
