#include "ops/convolution.h"

#include "ops/movement.h"
#include "ops/reduce.h"
#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

Shape window_sizes(const Window& window) {
  Shape sizes;
  for (const WindowAxis& axis : window) sizes.push_back(axis.size);
  return sizes;
}

Shape positions(const Shape& activation) { return {activation.begin(), activation.end() - 1}; }

double direct_flops(const Shape& strided, const Shape& weight) {
  return 2.0 * static_cast<double>(element_count(positions(strided))) * static_cast<double>(element_count(weight));
}

}  // namespace

Shape statistics_shape(Statistics statistics, const Shape& activation) {
  Shape shape(activation.size(), 1);
  if (statistics == Statistics::per_sample) shape[0] = activation[0];
  shape.back() = activation.back();
  return shape;
}

Convolution::Convolution(Direction direction, Window window, Shape extents, int64_t groups, bool bias)
    : direction(direction), window(std::move(window)), extents(std::move(extents)), groups(groups), bias(bias) {}

std::string Convolution::name() const {
  return direction == Direction::forward ? "Convolution" : "ConvolutionInputGradient";
}

std::string Convolution::describe() const {
  std::string result = text("{} {} groups {} of {}", name(), to_string(window), groups, to_string(sources));
  if (bias) result += " + bias";
  if (addend) result += gated ? " gated by" : " + addend";
  if (!activation.is_identity()) result += " " + to_string(activation);
  if (!split.empty()) result += " split " + to_string(split);
  if (statistics != Statistics::none) result += " with moments";
  return result;
}

std::vector<TensorType> Convolution::infer(const std::vector<TensorType>& inputs) const {
  require_valid(window, extents);
  check(std::ssize(inputs) == addend_input() + (addend ? 1 : 0), "{} got {} inputs", describe(), inputs.size());
  const Shape x = joined_shape(sources, inputs, 0, window.size());
  const Shape& weight = inputs[weight_input()].shape;
  if (weight.size() != x.size() || spatial_extents(weight) != window_sizes(window) || groups < 1 ||
      weight[0] % groups != 0 || element_count(weight) == 0) {
    fail("a weight of {} does not suit a window of {} in {} groups", to_string(weight), to_string(window), groups);
  }
  const bool forward = direction == Direction::forward;
  const int64_t taken = forward ? weight.back() * groups : weight[0];
  const int64_t channels = forward ? weight[0] : weight.back() * groups;
  if (x.back() != taken) fail("its weight takes {} channels, but its input has {}", taken, x.back());
  if (bias && inputs[bias_input()].shape != Shape{channels}) {
    fail("its bias is {}, but it has {} output channels", to_string(inputs[bias_input()].shape), channels);
  }

  const Shape result = activation_shape(x[0], extents, channels);
  check(!addend || inputs[addend_input()].shape == result, "{} has an addend of another shape", describe());
  std::vector<TensorType> outputs;
  for (int64_t share : split.empty() ? Shape{channels} : split) {
    outputs.push_back({activation_shape(x[0], extents, share), inputs[0].dtype});
  }
  if (statistics != Statistics::none)
    outputs.insert(outputs.end(), 2, {statistics_shape(statistics, result), DType::f64});
  return outputs;
}

void Convolution::differentiate(GradientBuilder& builder) const {
  check(sources.size() == 1 && sources[0].is_plain() && !addend && activation.is_identity() && split.empty() &&
            statistics == Statistics::none,
        "{} was fused before differentiation", describe());
  Graph& graph = builder.graph();
  const bool forward = direction == Direction::forward;
  const ValueId x = builder.input(0);
  const ValueId dy = builder.gradient();
  // The weight's gradient goes first, so that its all-reduce can run beside the rest.
  if (builder.wants(1)) {
    builder.give(1, graph.add(ConvolutionWeightGradient(window, groups), {forward ? x : dy, forward ? dy : x}));
  }
  if (bias && builder.wants(2)) {
    const ValueId sums = sum_to(graph, dy, statistics_shape(Statistics::per_channel, graph.shape(dy)));
    builder.give(2, reshape(graph, sums, graph.shape(builder.input(2))));
  }
  if (builder.wants(0)) {
    const Direction opposite = forward ? Direction::input_gradient : Direction::forward;
    const Convolution back(opposite, window, spatial_extents(graph.shape(x)), groups);
    builder.give(0, graph.add(back, {dy, builder.input(1)}));
  }
}

Domain Convolution::domain(const Signature& signature) const {
  const size_t rank = window.size() + 2;
  Domain domain{.extents = positions(signature.outputs[0].shape)};
  append_links(sources, signature, domain);
  domain.inputs.emplace_back(rank, kNoAxis);
  if (bias) domain.inputs.emplace_back(1, kNoAxis);
  if (addend) domain.inputs.push_back(activation_links(rank));
  domain.outputs.assign(std::max<size_t>(split.size(), 1), activation_links(rank));
  if (statistics != Statistics::none) {
    domain.outputs.insert(domain.outputs.end(), 2, per_channel_links(signature.outputs.back().shape));
  }
  return domain;
}

Region Convolution::reads(const Signature& signature, const Domain& domain, int input, const Region& part) const {
  if (!is_activation(sources, input)) return Op::reads(signature, domain, input, part);
  const Shape& shape = signature.inputs[input].shape;
  return direction == Direction::forward ? dense_region(window, part, shape) : strided_region(window, part, shape);
}

Shape Convolution::local_form(const Region& part, const std::vector<Region>& reads) const {
  return direction == Direction::forward ? window_shifts(window, reads[0], part)
                                         : window_shifts(window, part, reads[0]);
}

double Convolution::flops(const Signature& signature) const {
  const Shape& strided = direction == Direction::forward ? signature.outputs[0].shape : signature.inputs[0].shape;
  return direct_flops(strided, signature.inputs[weight_input()].shape);
}

InputRole Convolution::role(const Signature& /*signature*/, int input) const {
  if (input == weight_input()) return InputRole::weight;
  return is_activation(sources, input) || input == addend_input() ? InputRole::activation : InputRole::parameter;
}

std::string ConvolutionWeightGradient::describe() const {
  return text("{} {} groups {} of {} and {}{}", name(), to_string(window), groups, to_string(dense),
              through_normalize ? "the gradient through " : "", to_string(strided));
}

std::vector<TensorType> ConvolutionWeightGradient::infer(const std::vector<TensorType>& inputs) const {
  const Shape x = joined_shape(dense, inputs, 0, window.size());
  const Shape y = joined_shape(strided, inputs, first_strided_input(), window.size());
  require_valid(window, spatial_extents(y));
  return {{activation_shape(y.back(), window_sizes(window), x.back() / groups), DType::f32}};
}

Domain ConvolutionWeightGradient::domain(const Signature& signature) const {
  Domain domain{.extents = positions(signature.inputs[first_strided_input()].shape)};
  append_links(dense, signature, domain);
  append_links(strided, signature, domain);
  if (through_normalize) append_links(strided, signature, domain);
  domain.outputs.emplace_back(window.size() + 2, kNoAxis);
  return domain;
}

Region ConvolutionWeightGradient::reads(const Signature& signature, const Domain& domain, int input,
                                        const Region& part) const {
  if (!is_activation(dense, input)) return Op::reads(signature, domain, input, part);
  return dense_region(window, part, signature.inputs[input].shape);
}

InputRole ConvolutionWeightGradient::role(const Signature& /*signature*/, int input) const {
  const bool is_x = is_activation(dense, input) || is_activation(strided, input - first_strided_input());
  return is_x || input == dy_input() ? InputRole::activation : InputRole::parameter;
}

Shape ConvolutionWeightGradient::local_form(const Region& part, const std::vector<Region>& reads) const {
  return window_shifts(window, reads[0], part);
}

double ConvolutionWeightGradient::flops(const Signature& signature) const {
  return direct_flops(signature.inputs[first_strided_input()].shape, signature.outputs[0].shape);
}

}  // namespace ortrain
