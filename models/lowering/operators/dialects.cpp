// Operators that other tools than the frameworks' exporters write: quantisers, optimisers and old converters.
#include <algorithm>

#include "models/lowering/operators/operators.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// One number, or a list along the given axis of x.
Array along_axis(Call& call, const Array& list, int64_t index) {
  if (list.size() == 1) return reshaped(call.graph, list, {});
  const Array& x = call.input(0);
  Shape line(x.rank(), 1);
  line[x.axis(index)] = x.shape[x.axis(index)];
  return reshaped(call.graph, list, line);
}

// The input, the scale and the zero point.
Arrays quantisation_operands(Call& call) {
  if (call.node.integer("block_size", 0) != 0) fail("quantisation by blocks is not supported");
  const int64_t axis = call.node.integer("axis", 1);
  return {call.input(0), along_axis(call, call.input(1), axis),
          call.has(2) ? along_axis(call, call.input(2), axis) : scalar_array(0)};
}

Arrays quantize(Call& call) {
  using enum ElementType;
  const int64_t named = call.node.integer("output_dtype", 0);
  const ElementType unless_given = named == 0 ? uint8 : element_type(named);
  const ElementType type = call.has(2) ? call.input(2).type : unless_given;
  if (is_floating(type) || stored_size(type) > 2) fail("it must quantise to integers of 8 or 16 bits");
  const double levels = stored_size(type) == 1 ? 256 : 65536;
  const double least = type == int8 || type == int16 ? -levels / 2 : 0;
  const auto formula = [&](Scalars v) {
    const Scalar steps = v[0] / v[1];
    const Scalar fixed = steps.apply(Opcode::stop_gradient);
    // The gradient passes straight through the rounding.
    return minimum(maximum(fixed.apply(Opcode::round) + (steps - fixed) + v[2], least), least + levels - 1);
  };
  return {mapped(call.graph, quantisation_operands(call), formula, type)};
}

Arrays dequantize(Call& call) {
  return {mapped(
      call.graph, quantisation_operands(call), [](Scalars v) { return (v[0] - v[2]) * v[1]; }, call.input(1).type)};
}

Arrays affine(Call& call) {
  return {mapped(call.graph, {call.input(0)},
                 [&](Scalars x) { return x[0] * call.node.real("alpha", 1) + call.node.real("beta", 0); })};
}

Arrays image_scaler(Call& call) {
  std::vector<float> biases = call.node.reals("bias");
  if (biases.empty()) biases = {0};
  const Array bias = along_axis(call, known_array(Tensor({std::ssize(biases)}, biases), ElementType::float32), 1);
  return {
      mapped(call.graph, {call.input(0), bias}, [&](Scalars x) { return x[0] * call.node.real("scale", 1) + x[1]; })};
}

Arrays crop_operator(Call& call) {
  const Array& x = call.input(0);
  const Shape border = call.node.integers("border");  // Left, top, right, bottom.
  const Shape size = call.node.integers("scale");     // Height, width.
  if (x.rank() != 4 || border.size() != 4 || (!size.empty() && size.size() != 2) || std::ranges::min(border) < 0 ||
      std::ranges::max(border) > kMaxResampledExtent) {
    fail("it needs an input of 4 axes, a 'border' of 4 margins, and a 'scale' of 2 extents or none");
  }
  Picks picks;
  for (const int axis : {2, 3}) {
    const int64_t first = border[3 - axis];
    const int64_t count = size.empty() ? x.shape[axis] - first - border[5 - axis] : size[axis - 2];
    if (count < 1 || count > x.shape[axis] - first) fail("its crop does not fit an extent of {}", x.shape[axis]);
    picks[axis] = positions(first, count);
  }
  return {picked(call.graph, x, picks)};
}

Arrays quick_gelu(Call& call) {
  return {mapped(call.graph, {call.input(0)},
                 [&](Scalars x) { return x[0] * (x[0] * call.node.real("alpha", 1.702F)).apply(Opcode::sigmoid); })};
}

LowerFunction biased_gelu(bool by_tanh) {
  return [=](Call& call) -> Arrays {
    const Array bias = call.has(1) ? call.input(1) : scalar_array(0);
    return {mapped(call.graph, {call.input(0), bias}, [&](Scalars x) { return gelu(x[0] + x[1], by_tanh); })};
  };
}

}  // namespace

OperatorFamily dialect_operators() {
  return {"Quantised, optimised and old models",
          "Elementwise and Resample. ONNX Runtime's FusedConv and FusedGemm are taken apart when they are read",
          {{"Affine", affine},
           {"Crop", crop_operator},
           {"DequantizeLinear", dequantize, "By tensor or by axis. Weights that are stored as integers do not train."},
           {"ImageScaler", image_scaler},
           {"QuantizeLinear", quantize, "To integers of 8 or 16 bits, held as floats."},
           {"com.microsoft.BiasGelu", biased_gelu(false)},
           {"com.microsoft.FastGelu", biased_gelu(true)},
           {"com.microsoft.Gelu", biased_gelu(false)},
           {"com.microsoft.QuickGelu", quick_gelu}}};
}

}  // namespace ortrain
