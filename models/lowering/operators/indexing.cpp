#include <algorithm>

#include "models/lowering/baked_sizes.h"
#include "models/lowering/operators/operators.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

int64_t checked_index(int64_t index, int64_t extent) {
  if (index < -extent || index >= extent) fail("its index {} lies outside an axis of extent {}", index, extent);
  return index < 0 ? index + extent : index;
}

std::vector<int64_t> slice_positions(int64_t start, int64_t end, int64_t step, int64_t extent) {
  if (step == 0) fail("its step is 0");
  step = std::clamp(step, -extent - 1, extent + 1);
  if (extent == 0) return {};
  if (start < 0) start += extent;
  if (end < 0) end += extent;
  start = std::clamp<int64_t>(start, 0, step > 0 ? extent : extent - 1);
  end = step > 0 ? std::clamp<int64_t>(end, 0, extent) : std::clamp<int64_t>(end, -1, extent - 1);
  const int64_t count = step > 0 ? ceil_div(end - start, step) : ceil_div(start - end, -step);
  return positions(start, std::max<int64_t>(count, 0), step);
}

Arrays slice(Call& call) {
  const Array& x = call.input(0);
  const Shape starts = call.integers(1, "starts");
  const Shape ends = call.integers(2, "ends");
  std::vector<int> axes = call.axes(3, "axes", x.rank());
  if (axes.empty()) axes = plain_order(std::min(starts.size(), x.shape.size()));
  const Shape steps = call.has(4) ? call.integers(4) : Shape(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
    fail("its starts, ends, axes and steps differ in number");
  }
  Picks picks;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t end =
        steps[i] > 0 && call.is_baked(2) ? adapted_slice_end(call, axes[i], starts[i], ends[i]) : ends[i];
    picks[axes[i]] = slice_positions(starts[i], end, steps[i], x.shape[axes[i]]);
  }
  return {picked(call.graph, x, picks)};
}

Arrays split(Call& call) {
  const Array& x = call.input(0);
  const int axis = x.axis(call.node.integer("axis", 0));
  const int64_t total = x.shape[axis];
  Shape extents = call.integers(1, "split");
  if (extents.empty()) {
    const int64_t count = std::ssize(call.node.outputs);
    const int64_t each = ceil_div(total, std::max<int64_t>(count, 1));
    for (int64_t i = 0; i < count; ++i) extents.push_back(std::clamp<int64_t>(total - i * each, 0, each));
  }
  Arrays parts;
  int64_t start = 0;
  for (const int64_t extent : extents) {
    if (extent < 0 || extent > total - start) break;
    parts.push_back(picked(call.graph, x, {{axis, positions(start, extent)}}));
    start += extent;
  }
  if (start != total || parts.size() != call.node.outputs.size()) {
    fail("cannot cut an extent of {} into {} parts of {}", total, call.node.outputs.size(), to_string(extents));
  }
  return parts;
}

PadMode pad_mode(const OnnxNode& node) {
  const std::string mode = node.word("mode", "constant");
  if (mode == "constant") return PadMode::constant;
  if (mode == "reflect") return PadMode::reflect;
  if (mode == "edge") return PadMode::edge;
  if (mode != "wrap") fail("its 'mode' is '{}', which ONNX does not define", mode);
  return PadMode::wrap;
}

// Negative amounts crop, and what is left is padded.
std::vector<int64_t> padded_positions(int64_t extent, int64_t before, int64_t after, PadMode mode) {
  if (std::min(before, after) < -extent || std::max(before, after) > kMaxResampledExtent) {
    fail("cannot pad an extent of {} by {} and {}", extent, before, after);
  }
  const int64_t first = std::max<int64_t>(-before, 0);
  const int64_t kept = extent - first + std::min<int64_t>(after, 0);
  std::vector<int64_t> sources = positions(-std::max<int64_t>(before, 0), before + extent + after);
  for (int64_t& source : sources) {
    source = kept > 0 ? padded_source(source, kept, mode) : -1;
    if (source >= 0) source += first;
  }
  return sources;
}

Arrays pad_operator(Call& call) {
  const Array& x = call.input(0);
  const Shape amounts = call.integers(1, "pads");
  const std::vector<int> axes = call.has(3) ? call.axes(3, "axes", x.rank()) : plain_order(x.rank());
  if (amounts.size() != 2 * axes.size()) fail("it has {} amounts for {} axes", amounts.size(), axes.size());
  Picks picks;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t after = amounts[axes.size() + i];
    if (amounts[i] != 0 || after != 0)
      picks[axes[i]] = padded_positions(x.shape[axes[i]], amounts[i], after, pad_mode(call.node));
  }
  if (picks.empty()) return {x};
  return {picked(call.graph, x, picks, call.has(2) ? call.number(2) : call.node.real("value", 0))};
}

Arrays tile(Call& call) {
  const Array& x = call.input(0);
  const Shape repeats = call.integers(1);
  if (repeats.size() != x.shape.size()) fail("it has {} repeats for {} axes", repeats.size(), x.rank());
  Picks picks;
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape.push_back(element_count({x.shape[axis], repeats[axis]}));
    if (repeats[axis] == 1 || (x.shape[axis] == 1 && repeats[axis] > 0)) continue;
    picks[axis] = positions(0, shape.back());
    for (int64_t& source : picks[axis]) source %= x.shape[axis];
  }
  return {expanded(call.graph, picked(call.graph, x, picks), shape)};
}

Arrays gather(Call& call) {
  const Array& x = call.input(0);
  const int axis = x.axis(call.node.integer("axis", 0));
  if (!call.input(1).known) return {looked_up(call.graph, x, axis, call.input(1))};
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + axis), call.input(1).shape.begin(), call.input(1).shape.end());
  std::vector<int64_t> sources = call.integers(1);
  for (int64_t& source : sources) source = checked_index(source, x.shape[axis]);
  return {reshaped(call.graph, picked(call.graph, x, {{axis, sources}}), shape)};
}

// What GatherND and ScatterND address: the data seen as a matrix, and some of its rows.
struct Rows {
  Array matrix;
  std::vector<int64_t> chosen;
  Shape shape;  // Of the chosen rows together.
};

Rows indexed_rows(Call& call) {
  const Array& x = call.input(0);
  const Shape& index_shape = call.input(1).shape;
  if (index_shape.empty() || index_shape.back() < 1 || index_shape.back() > x.rank() ||
      call.node.integer("batch_dims", 0) != 0) {
    fail("indices of shape {} into {}, or batch dimensions, are not supported", to_string(index_shape),
         to_string(x.shape));
  }
  const int64_t depth = index_shape.back();
  const Shape outer(x.shape.begin(), x.shape.begin() + depth);
  const Shape inner(x.shape.begin() + depth, x.shape.end());
  Rows rows{.matrix = reshaped(call.graph, x, {element_count(outer), element_count(inner)}),
            .shape = {index_shape.begin(), index_shape.end() - 1}};
  rows.shape.insert(rows.shape.end(), inner.begin(), inner.end());
  const std::vector<int64_t> indices = call.integers(1);
  rows.chosen.resize(indices.size() / depth);
  auto index = indices.begin();
  for (int64_t& row : rows.chosen) {
    for (const int64_t extent : outer) row = row * extent + checked_index(*index++, extent);
  }
  return rows;
}

Arrays gather_rows(Call& call) {
  const Rows rows = indexed_rows(call);
  return {reshaped(call.graph, picked(call.graph, rows.matrix, {{0, rows.chosen}}), rows.shape)};
}

Arrays scatter_rows(Call& call) {
  if (call.node.word("reduction", "none") != "none") fail("scattering with a reduction is not supported");
  if (const auto found = call.lowering.pool_indices.find(call.node.input(1));
      found != call.lowering.pool_indices.end()) {
    const OnnxNode& pool = *found->second.pool;
    const Array ones = expanded(call.graph, scalar_array(1), call.lowering.value(pool.outputs.front()).shape);
    const Array values = unpooled(call, call.input(2), pool);
    if (call.input(0).shape != Shape{values.size()})
      fail("it must unpool into a list of the elements of its pool's input");
    const Array merged =
        mapped(call.graph, {values, unpooled(call, ones, pool), reshaped(call.graph, call.input(0), values.shape)},
               [](Scalars v) { return v[1].select(v[0], v[2]); });
    return {reshaped(call.graph, merged, call.input(0).shape)};
  }
  const Rows rows = indexed_rows(call);
  const int64_t count = rows.matrix.shape[0];
  const Array updates = reshaped(call.graph, call.input(2), {std::ssize(rows.chosen), rows.matrix.shape[1]});
  std::vector<int64_t> sources = positions(0, count);
  for (int64_t i = 0; i < std::ssize(rows.chosen); ++i) sources[rows.chosen[i]] = count + i;
  const Array both = concatenated(call.graph, {rows.matrix, updates}, 0);
  return {reshaped(call.graph, picked(call.graph, both, {{0, sources}}), call.input(0).shape)};
}

}  // namespace

OperatorFamily indexing_operators() {
  return {"Indexing and padding",
          "Resample, and GridSample for indices that depend on the data",
          {{"Gather", gather, "Indices that depend on the data choose among up to 1,048,576 entries."},
           {"GatherND", gather_rows, "Known indices; no batch dimensions."},
           {"Pad", pad_operator, "Constant, reflect, edge and wrap; negative amounts crop."},
           {"ScatterND", scatter_rows, "Known indices, or those of a MaxPool, as for MaxUnpool; no reduction."},
           {"Slice", slice},
           {"Split", split},
           {"Tile", tile}}};
}

}  // namespace ortrain
