#include "backends/cpu/convolution/problem.h"

namespace ortrain::cpu {

Result::Result(const KernelRequest& request, const Convolution& op)
    : grid(request.outputs[0]),
      activation(op.activation),
      gated(op.gated),
      bias_input(op.bias ? op.bias_input() : -1),
      addend_input(op.addend ? op.addend_input() : -1) {
  for (int64_t width : op.split.empty() ? Shape{request.outputs[0].whole.back()} : op.split) {
    parts.push_back({{channels, channels + width}});
    channels += width;
  }
}

Result Result::bound(const KernelArguments& arguments) const {
  Result copy = *this;
  for (int index = 0; index < std::ssize(parts); ++index) copy.parts[index].y = output(arguments, index);
  if (bias_input >= 0) copy.bias = input(arguments, bias_input);
  if (addend_input >= 0) copy.addend = input(arguments, addend_input);
  return copy;
}

ConvolutionProblem::ConvolutionProblem(const KernelRequest& request, const Convolution& op)
    : forward(op.direction == Convolution::Direction::forward),
      source(request, op.sources, 0),
      result(request, op),
      window(forward ? local_window3(op.window, request.inputs[0], request.outputs[0])
                     : local_window3(op.window, request.outputs[0], request.inputs[0])),
      groups(op.groups),
      weight_input(op.weight_input()),
      keeps_weight(is_unchanging(request, weight_input)),
      takes_statistics(op.statistics != Statistics::none) {}

WeightGradientProblem::WeightGradientProblem(const KernelRequest& request, const ConvolutionWeightGradient& op)
    : dense(request, op.dense, 0),
      strided(request, op.strided, op.first_strided_input()),
      window(local_window3(op.window, request.inputs[0], request.inputs[op.first_strided_input()])),
      groups(op.groups),
      weight_size(request.outputs[0].size()),
      dy_input(op.through_normalize ? op.dy_input() : -1) {}

}  // namespace ortrain::cpu
