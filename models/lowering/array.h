// ONNX values while a model is lowered, and the few operations on them from which all operators are built.
// Each operation works on the host if its operands are known, which is how shape arithmetic folds away.
#pragma once

#include <memory>

#include "models/onnx/onnx_model.h"
#include "ops/elementwise.h"
#include "ops/resample.h"

namespace ortrain {

// Axis i in memory is the ONNX axis order[i].
using AxisOrder = std::vector<int>;

AxisOrder plain_order(size_t rank);
// Of an array whose ONNX axes are [N, C, spatial...].
AxisOrder channels_last_order(size_t rank);

struct Array {
  Shape shape;  // As ONNX sees it.
  ElementType type = ElementType::float32;

  // Either the elements, in ONNX's order...
  std::shared_ptr<const Tensor> known;
  // ...or an f32 value with the elements of a packed tensor of permuted(shape, order). The value's own shape may
  // differ, so that transposes, and reshapes that undo each other, leave no trace in the graph.
  ValueId id = kNoValue;
  AxisOrder order;
  // What this is a reshape of. Starting from there often avoids moving elements.
  std::shared_ptr<const Array> reshaped_from;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return element_count(shape); }
  // Counts negative axes from the end, and throws an Error for one that does not exist.
  int axis(int64_t index) const;
};

using Arrays = std::vector<Array>;

// Limits on what a model may ask for: the length of an axis that is resampled, and the size of a folded constant.
inline constexpr int64_t kMaxResampledExtent = int64_t{1} << 26;
inline constexpr int64_t kMaxFoldedElements = int64_t{1} << 26;

Array known_array(Tensor elements, ElementType type);
Array known_array(const OnnxTensor& tensor);
Array integer_array(const std::vector<int64_t>& elements);
Array scalar_array(double value, ElementType type = ElementType::float32);
// `id` has its axes in the given order.
Array graph_array(const Graph& graph, ValueId id, AxisOrder order, ElementType type = ElementType::float32);

// A value of the graph that holds the array with its axes in the given order.
ValueId stored(Graph& graph, const Array& x, const AxisOrder& order);
ValueId channels_last(Graph& graph, const Array& x);
// Whether stored() can do without moving elements.
bool is_stored_as(const Array& x, const AxisOrder& order);

// Runs of axes that a reshape merges or factors into each other. Axes of extent 1 are in none.
struct AxisGroup {
  std::vector<int> from;
  std::vector<int> to;
};
std::vector<AxisGroup> reshape_groups(const Shape& from, const Shape& to);

Array reshaped(Graph& graph, const Array& x, const Shape& shape);
// With leading axes of extent 1.
Array with_rank(Graph& graph, const Array& x, int rank);
Array transposed(const Array& x, const std::vector<int>& permutation);
Array concatenated(Graph& graph, const Arrays& parts, int axis);
Array expanded(Graph& graph, const Array& x, const Shape& shape);

// One map for each ONNX axis, or null. Never folded.
Array resampled(Graph& graph, const Array& x, const Resample::Maps& maps, float fill = 0);
// For some axes, the position that each position of the result copies; a negative one gives `fill`.
using Picks = std::map<int, std::vector<int64_t>>;
Array picked(Graph& graph, const Array& x, const Picks& picks, double fill = 0);
// `count` positions from `first` on. Throws an Error if there are absurdly many.
std::vector<int64_t> positions(int64_t first, int64_t count, int64_t step = 1);

using Formula = std::function<Scalar(Scalars)>;
// Operands broadcast. The result has the first operand's type, unless another is given.
Array mapped(Graph& graph, const Arrays& operands, const Formula& formula);
Array mapped(Graph& graph, const Arrays& operands, const Formula& formula, ElementType type);

// These keep the reduced axes.
Array reduced(Graph& graph, const Array& x, Combiner combiner, const std::vector<int>& axes);
Array averaged(Graph& graph, const Array& x, const std::vector<int>& axes);
// The axes from `first` to the last.
std::vector<int> axes_from(int first, int rank);

}  // namespace ortrain
