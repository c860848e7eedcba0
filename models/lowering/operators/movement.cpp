#include <algorithm>

#include "models/lowering/baked_sizes.h"
#include "models/lowering/operators/operators.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// Nothing if the entries do not suit the input.
std::optional<Shape> resolved_shape(const Call& call, Shape target, int open_axis) {
  const Array& x = call.input(0);
  const bool zero_copies = call.node.integer("allowzero", 0) == 0;
  for (size_t axis = 0; axis < std::min(target.size(), x.shape.size()); ++axis) {
    if (target[axis] == 0 && zero_copies) target[axis] = x.shape[axis];
  }
  if (open_axis != kNoAxis) {
    target[open_axis] = 1;
    target[open_axis] = x.size() / std::max<int64_t>(element_count(target), 1);
  }
  if (element_count(target) != x.size()) return std::nullopt;
  return target;
}

Arrays reshape_operator(Call& call) {
  const Array& x = call.input(0);
  const Shape target = call.integers(1);
  const auto open = std::ranges::find(target, -1);
  const int open_axis = open == target.end() ? kNoAxis : static_cast<int>(open - target.begin());
  std::optional<Shape> shape = resolved_shape(call, target, open_axis);
  // A baked shape is adapted even where it would fit: its open axis would swallow the change, often into the batch.
  if (call.is_baked(1) || (!shape && !x.known && call.exported_output() != nullptr)) {
    shape = adapted_reshape(call, open_axis);
  }
  if (!shape) fail("cannot reshape {} to {}", to_string(x.shape), to_string(target));
  return {reshaped(call.graph, x, *shape)};
}

Arrays flatten(Call& call) {
  const Array& x = call.input(0);
  const int64_t index = call.node.integer("axis", 1);
  const auto cut = x.shape.begin() + (index == x.rank() ? x.rank() : x.axis(index));
  return {
      reshaped(call.graph, x, {element_count(Shape(x.shape.begin(), cut)), element_count(Shape(cut, x.shape.end()))})};
}

Arrays squeeze(Call& call) {
  const Array& x = call.input(0);
  const std::vector<int> axes = call.axes(1, "axes", x.rank());
  // With no axes named, those go that went at the exported size.
  const Shape& deciding = call.exported_output() != nullptr ? call.exported_input(0)->shape : x.shape;
  std::vector<int> kept = plain_order(x.rank());
  std::erase_if(kept, [&](int axis) {
    return axes.empty() ? x.shape[axis] == 1 && deciding[axis] == 1 : std::ranges::count(axes, axis) > 0;
  });
  return {reshaped(call.graph, x, permuted(x.shape, kept))};
}

Arrays unsqueeze(Call& call) {
  const Array& x = call.input(0);
  const size_t added = call.integers(1, "axes").size();
  if (added > kMaxRank) fail("it adds {} axes, and at most {} are supported", added, kMaxRank);
  std::vector<int> axes = call.axes(1, "axes", x.rank() + static_cast<int>(added));
  std::ranges::sort(axes);
  Shape shape = x.shape;
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return {reshaped(call.graph, x, shape)};
}

Arrays transpose_operator(Call& call) {
  const Array& x = call.input(0);
  std::vector<int> permutation = call.axes(SIZE_MAX, "perm", x.rank());
  if (permutation.empty()) {
    permutation = plain_order(x.rank());
    std::ranges::reverse(permutation);
  }
  return {transposed(x, permutation)};
}

// Exported with a batch of 1, a class token needs no Expand, so it must now be given the batch.
void share_batch(Call& call, Arrays& parts) {
  int64_t batch = 1;
  for (size_t slot = 0; slot < parts.size(); ++slot) {
    const Array* before = call.exported_input(slot);
    if (before == nullptr || before->rank() < 2 || before->shape[0] != 1 || parts[slot].rank() < 2) return;
    batch = std::max(batch, parts[slot].shape[0]);
  }
  for (Array& part : parts) {
    Shape shape = part.shape;
    shape[0] = batch;
    part = expanded(call.graph, part, shape);
  }
}

Arrays concat_operator(Call& call) {
  Arrays parts = call.inputs();
  const int axis = std::ranges::max_element(parts, {}, &Array::rank)->axis(call.node.integer("axis"));
  if (axis > 0) share_batch(call, parts);
  return {concatenated(call.graph, parts, axis)};
}

Arrays expand(Call& call) {
  return {expanded(call.graph, call.input(0), call.is_baked(1) ? adapted_expand(call) : call.integers(1))};
}

int64_t block_size(const Call& call) {
  const int64_t block = call.node.integer("blocksize");
  if (call.input(0).rank() != 4 || block < 1 || block > kMaxResampledExtent) {
    fail("it cannot cut {} into blocks of {}", to_string(call.input(0).shape), block);
  }
  return block;
}

Arrays depth_to_space(Call& call) {
  const Array& x = call.input(0);
  const int64_t block = block_size(call);
  const auto [n, c, h, w] = std::array{x.shape[0], x.shape[1] / (block * block), x.shape[2], x.shape[3]};
  const Array spread = call.node.word("mode", "DCR") == "DCR"
                           ? transposed(reshaped(call.graph, x, {n, block, block, c, h, w}), {0, 3, 4, 1, 5, 2})
                           : transposed(reshaped(call.graph, x, {n, c, block, block, h, w}), {0, 1, 4, 2, 5, 3});
  return {reshaped(call.graph, spread, {n, c, h * block, w * block})};
}

Arrays space_to_depth(Call& call) {
  const Array& x = call.input(0);
  const int64_t block = block_size(call);
  const auto [n, c, h, w] = std::array{x.shape[0], x.shape[1], x.shape[2] / block, x.shape[3] / block};
  const Array blocks = reshaped(call.graph, x, {n, c, h, block, w, block});
  // Laid out as it will be wanted, so that one transpose does.
  const Array gathered = transposed(blocks, {0, 3, 5, 1, 2, 4});
  const AxisOrder order{0, 4, 5, 1, 2, 3};
  const Array moved = graph_array(call.graph, stored(call.graph, gathered, order), order, x.type);
  return {reshaped(call.graph, moved, {n, c * block * block, h, w})};
}

}  // namespace

OperatorFamily movement_operators() {
  return {"Rearranging",
          "Reshape, Transpose and Concat. A transpose is carried out only where an op needs another order in memory",
          {{"Concat", concat_operator},
           {"DepthToSpace", depth_to_space},
           {"Expand", expand},
           {"Flatten", flatten},
           {"Identity", [](Call& call) -> Arrays { return {call.input(0)}; }},
           {"Reshape", reshape_operator},
           {"SpaceToDepth", space_to_depth},
           {"Squeeze", squeeze},
           {"Transpose", transpose_operator},
           {"Unsqueeze", unsqueeze}}};
}

}  // namespace ortrain
