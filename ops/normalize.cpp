#include "ops/normalize.h"

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// Checks that the inputs from `first` on, but for a projection, are per-channel operands of the one before them.
void require_per_channel(const std::vector<TensorType>& inputs, size_t first, bool projected = false) {
  const Shape& x = inputs[first - 1].shape;
  if (x.size() < 2) fail("its input is {}, but must have a batch and channels", to_string(x));
  for (size_t i = first; i < inputs.size() - (projected ? 1 : 0); ++i) {
    const Shape& shape = inputs[i].shape;
    if (shape != inputs[first].shape || (shape != statistics_shape(Statistics::per_channel, x) &&
                                         shape != statistics_shape(Statistics::per_sample, x))) {
      fail("a scale or shift of {} does not suit a tensor of {}", to_string(shape), to_string(x));
    }
  }
}

// Gives each channel the mean over its group.
ValueId share_within_groups(Graph& graph, ValueId sums, int64_t groups) {
  const Shape shape = graph.shape(sums);
  const Shape grouped{shape[0], groups, shape.back() / groups};
  return reshape(graph, broadcast(graph, mean(graph, reshape(graph, sums, grouped), {2}), grouped), shape);
}

}  // namespace

std::vector<TensorType> Moments::infer(const std::vector<TensorType>& inputs) const {
  require_per_channel(inputs, 1);
  return {2, TensorType{statistics_shape(statistics, inputs[0].shape), DType::f64}};
}

void Moments::differentiate(GradientBuilder& builder) const {
  Graph& graph = builder.graph();
  std::vector<ValueId> gradients;
  for (int output : {0, 1}) {
    const ValueId given = builder.gradient(output);
    gradients.push_back(given != kNoValue ? given : fill(graph, graph.shape(builder.output(output)), 0));
  }
  const std::vector<ValueId> line =
      map_many(graph, gradients, {DType::f32, DType::f32}, [](Scalars d) { return std::vector{2 * d[1], d[0]}; });
  builder.give(0, graph.add(Normalize(), {builder.input(0), line[0], line[1]}));
}

Domain Moments::domain(const Signature& signature) const {
  return broadcast_domain(signature, signature.inputs[0].shape);
}

std::string ChannelAffine::describe() const {
  return text("{} {}{}", name(), to_string(activation), projected ? " of a projection" : "");
}

Domain ChannelAffine::domain(const Signature& signature) const {
  Domain domain = broadcast_domain(signature, signature.inputs[projected ? 1 : 0].shape);
  if (projected) {
    domain.inputs.front().back() = kNoAxis;
    std::fill(domain.inputs.back().begin(), domain.inputs.back().end() - 1, kNoAxis);
  }
  return domain;
}

InputRole ChannelAffine::role(const Signature& /*signature*/, int input) const {
  return input <= 1 ? InputRole::activation : InputRole::parameter;
}

InputRole Normalize::role(const Signature& /*signature*/, int input) const {
  return input == 0 ? InputRole::activation : InputRole::parameter;
}

std::vector<TensorType> Normalize::infer(const std::vector<TensorType>& inputs) const {
  require_per_channel(inputs, 1);
  return {inputs[0]};
}

void Normalize::differentiate(GradientBuilder& builder) const {
  Graph& graph = builder.graph();
  const std::vector operands{builder.gradient(), builder.input(0), builder.input(1), builder.input(2)};
  if (builder.wants(1) || builder.wants(2)) {
    const std::vector<ValueId> sums = graph.add_node(std::make_shared<const NormalizeSums>(activation), operands);
    builder.give(1, cast(graph, sums[0], DType::f32));
    builder.give(2, cast(graph, sums[1], DType::f32));
  }
  if (builder.wants(0)) builder.give(0, graph.add(NormalizeGradient(activation), operands));
}

std::vector<TensorType> NormalizeSums::infer(const std::vector<TensorType>& inputs) const {
  require_per_channel(inputs, 2, projected);
  std::vector outputs(2, TensorType{inputs[2].shape, DType::f64});
  if (normalizes) outputs.insert(outputs.begin(), inputs[1]);
  return outputs;
}

std::vector<TensorType> NormalizeGradient::infer(const std::vector<TensorType>& inputs) const {
  require_per_channel(inputs, 2, projected);
  return {inputs[1]};
}

MeanAndVariance mean_and_variance(Graph& graph, ValueId x, Statistics statistics, int64_t groups) {
  std::vector<ValueId> sums = graph.add_node(std::make_shared<const Moments>(statistics), {x});
  const Shape shape = graph.shape(sums[0]);
  if (groups > 0 && groups != shape.back()) {
    if (shape.back() % groups != 0) fail("'{}': {} channels do not make {} groups", graph.layer, shape.back(), groups);
    for (ValueId& sum : sums) sum = share_within_groups(graph, sum, groups);
  }
  const double count = static_cast<double>(element_count(graph.shape(x))) / static_cast<double>(element_count(shape));
  const std::vector<ValueId> results = map_many(graph, sums, {DType::f64, DType::f64}, [&](Scalars s) {
    const Scalar average = s[0] / count;
    return std::vector{average, maximum(s[1] / count - average * average, 0)};
  });
  return {results[0], results[1]};
}

ValueId normalize(Graph& graph, ValueId x, MeanAndVariance statistics, ValueId gamma, ValueId beta, double epsilon) {
  std::vector<ValueId> line =
      map_many(graph, {statistics.mean, statistics.variance, gamma, beta}, {DType::f32, DType::f32}, [&](Scalars v) {
        const Scalar factor = v[2] / (v[1] + epsilon).apply(Opcode::sqrt);
        return std::vector{factor, v[3] - v[0] * factor};
      });
  for (ValueId& operand : line) {
    Shape shape = graph.shape(operand);
    if (shape.size() < graph.shape(x).size()) shape.insert(shape.begin(), graph.shape(x).size() - shape.size(), 1);
    operand = reshape(graph, operand, shape);
  }
  return graph.add(Normalize(), {x, line[0], line[1]});
}

void absorb_activations(Graph& graph) {
  const Uses uses(graph);
  for (Node& node : graph.nodes) {
    const auto* formula = node.as<Elementwise>();
    const std::optional<Activation> activation = formula != nullptr ? formula->as_activation() : std::nullopt;
    if (!activation) continue;
    const ValueId x = node.inputs[0];
    if (uses.producer[x] < 0 || uses.consumers[x].size() != 1 || graph.shape(x) != formula->shape) continue;
    const Node& producer = graph.nodes[uses.producer[x]];
    if (producer.as<Normalize>() == nullptr || !producer.as<Normalize>()->activation.is_identity()) continue;
    node = {std::make_shared<const Normalize>(*activation), producer.inputs, node.outputs, producer.layer, node.phase};
  }
}

}  // namespace ortrain
