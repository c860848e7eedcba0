#include "training/step/step_graph.h"

#include <algorithm>
#include <cmath>

#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/resample.h"
#include "runtime/error.h"
#include "training/step/metrics.h"

namespace ortrain {
namespace {

// A scalar or a vector is taken as samples of one channel.
ValueId with_class_axis(Graph& graph, ValueId x) {
  const Shape shape = graph.shape(x);
  return shape.size() >= 2 ? x : reshape(graph, x, {element_count(shape), 1});
}

// The link that the output ends in, or else the one that the loss implies.
Link link_of(Head head, int64_t channels, const Loss& loss) {
  if (head != Head::none) return head == Head::sigmoid ? Link::sigmoid : Link::softmax;
  const bool independent_channels = loss.has(LossKind::bce) && !loss.has(LossKind::ce);
  return channels == 1 || independent_channels ? Link::sigmoid : Link::softmax;
}

Prediction prediction_of(Graph& graph, const BoundOutput& output, const Loss& loss) {
  const ValueId values = with_class_axis(graph, output.value);
  return {values, with_class_axis(graph, output.logits), link_of(output.head, graph.shape(values).back(), loss)};
}

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Target add_target(Graph& graph, const Port& port, const BoundOutput& output, const BatchShape& batch) {
  const Shape expected = graph.shape(output.value);
  const Shape& given = batch.target.value();
  if (squeezed(given) != squeezed(expected)) {
    const auto shown = [&](const Shape& shape) {
      return to_string(shape.size() == port.to_ours.size() ? permuted(shape, port.to_users()) : shape);
    };
    fail("a batch of targets is {}, but the model's output '{}' is {}. Give targets of the output's shape.",
         shown(given), output.name, shown(expected));
  }
  const int batch_axis = output.per_sample && !given.empty() ? 0 : kNoAxis;
  const int row_axis = port.is_image() && given == expected ? 1 : kNoAxis;
  const ValueId values = graph.add_input(kTargetInput, {given}, batch_axis, row_axis);
  Target target{.values = with_class_axis(graph, reshape(graph, values, expected))};
  if (batch.has_counted) {
    const auto one_channel = [](Shape shape) {
      shape.back() = 1;
      return shape;
    };
    const ValueId counted = graph.add_input(kCountedInput, {one_channel(given)}, batch_axis, row_axis);
    target.counted = reshape(graph, counted, one_channel(graph.shape(target.values)));
  }
  return target;
}

AxisMap nearest_map(int64_t from, int64_t to) {
  std::vector<int64_t> sources(to);
  for (int64_t i = 0; i < to; ++i) sources[i] = i * from / to;
  return AxisMap::picking(from, sources);
}

AxisMap linear_map(int64_t from, int64_t to) {
  AxisMap map(from);
  for (int64_t i = 0; i < to; ++i) {
    const double position = std::clamp((i + 0.5) * from / to - 0.5, 0.0, from - 1.0);
    const auto below = static_cast<int64_t>(position);
    const auto share = static_cast<float>(position - below);
    map.append({{below, 1 - share}, {std::min(below + 1, from - 1), share}});
  }
  return map;
}

ValueId stretched(Graph& graph, ValueId x, const Shape& extent, AxisMap (*make_map)(int64_t, int64_t)) {
  const Shape shape = graph.shape(x);
  Resample::Maps maps(shape.size());
  for (size_t axis = 1; axis <= extent.size(); ++axis) {
    maps[axis] = std::make_shared<const AxisMap>(make_map(shape[axis], extent[axis - 1]));
  }
  return resample(graph, x, std::move(maps));
}

Target at_size_of(Graph& graph, const Target& target, const BoundOutput& output) {
  const Shape from = graph.shape(target.values);
  const Shape to = graph.shape(with_class_axis(graph, output.value));
  if (from.size() != to.size() || from.front() != to.front() || from.back() != to.back()) {
    fail(
        "the output '{}' is {}, which is not the first output's {} at another size. Give it no weight in "
        "--output-weights.",
        output.name, to_string(to), to_string(from));
  }
  const Shape extent(to.begin() + 1, to.end() - 1);
  return {stretched(graph, target.values, extent, nearest_map),
          target.counted == kNoValue ? kNoValue : stretched(graph, target.counted, extent, nearest_map)};
}

struct Supervision {
  Prediction prediction;  // Of the first output.
  Target target;
  ValueId loss = kNoValue;
};

Supervision supervise(const Model& model, BoundModel& bound, const BatchShape& shape, const Objective& objective) {
  Graph& graph = bound.graph;
  graph.layer = "loss";
  const std::vector<double> weights = objective.output_weights.empty() ? std::vector{1.0} : objective.output_weights;
  if (weights.size() > bound.outputs.size()) {
    fail("--output-weights has {} numbers, but there are {} outputs.", weights.size(), bound.outputs.size());
  }
  if (!(std::ranges::min(weights) >= 0 && std::ranges::max(weights) > 0))
    fail("--output-weights may not be negative, or all 0.");
  Supervision result{prediction_of(graph, bound.outputs.front(), objective.loss),
                     add_target(graph, model.outputs().front(), bound.outputs.front(), shape)};
  result.loss = add_loss(graph, objective.loss, result.prediction, result.target);
  if (weights.front() != 1) result.loss = scale(graph, result.loss, weights.front());
  for (size_t i = 1; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    const Prediction prediction = prediction_of(graph, bound.outputs[i], objective.loss);
    const ValueId loss =
        add_loss(graph, objective.loss, prediction, at_size_of(graph, result.target, bound.outputs[i]));
    result.loss = add(graph, result.loss, scale(graph, loss, weights[i]));
  }
  return result;
}

ValueId supervise_and_score(const Model& model, BoundModel& bound, const BatchShape& shape,
                            const Objective& objective) {
  const Supervision supervision = supervise(model, bound, shape, objective);
  bound.graph.layer = "metrics";
  output_loss(bound.graph, supervision.loss, supervision.target);
  if (objective.loss.wants_classes()) {
    output_class_sums(bound.graph, supervision.prediction, supervision.target);
  } else if (model.outputs().front().is_image()) {
    output_squared_error(bound.graph, supervision.prediction, supervision.target);
  }
  return supervision.loss;
}

Graph finished(Graph graph) {
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace

Graph training_graph(const Model& model, const BatchShape& shape, const Objective& objective, Mode mode,
                     const OptimizerOptions& optimizer, bool scale_loss) {
  BoundModel bound = model.bind(shape.inputs, mode);
  const ValueId loss = supervise_and_score(model, bound, shape, objective);
  if (add_optimizer(bound.graph, loss, bound.trainable, optimizer, scale_loss) == 0) {
    fail(
        "there is nothing to train: the loss depends on no weight that is not frozen. `ortrain inspect` tells which "
        "tensors train, and --unfreeze adds others.");
  }
  return finished(std::move(bound.graph));
}

Graph evaluation_graph(const Model& model, const BatchShape& shape, const Objective& objective) {
  BoundModel bound = model.bind(shape.inputs);
  supervise_and_score(model, bound, shape, objective);
  return finished(std::move(bound.graph));
}

Graph input_gradient_graph(const Model& model, const BatchShape& shape, const Objective& objective) {
  BoundModel bound = model.bind(shape.inputs);
  Graph& graph = bound.graph;
  const BoundOutput& first = bound.outputs.front();
  graph.layer = "loss";
  if (!shape.target && element_count(graph.shape(first.value)) > shape.inputs.front().front()) {
    fail(
        "the model's output '{}' is {}, not a scalar to minimise. Choose another --output, or give a --loss (and for "
        "`ortrain optimize` its --targets).",
        first.name, to_string(graph.shape(first.value)));
  }
  const ValueId loss = shape.target ? supervise(model, bound, shape, objective).loss : sum_all(graph, first.value);
  const ValueId gradient =
      differentiate(graph, loss, {bound.inputs.front()}, graph.add_input(kLossScaleInput, {})).front();
  if (gradient == kNoValue) fail("the model's output '{}' has no gradient by its input.", first.name);
  graph.outputs = {{kLossOutput, loss}, {kGradientOutput, gradient}};
  return finished(std::move(graph));
}

Graph inference_graph(const Model& model, const InferenceShape& shape, const std::optional<Loss>& probabilities_of) {
  BoundModel bound = model.bind(shape.inputs);
  Graph& graph = bound.graph;
  const BoundOutput& first = bound.outputs.front();
  graph.layer = first.name;
  ValueId result = first.value;
  if (probabilities_of) {
    result = reshape(graph, probabilities(graph, prediction_of(graph, first, *probabilities_of)), graph.shape(result));
  }
  if (!shape.stretch_to.empty()) {
    Region kept = whole(graph.shape(result));
    std::ranges::copy(shape.kept, kept.begin() + 1);
    result = stretched(graph, crop(graph, result, kept), shape.stretch_to, linear_map);
  }
  graph.outputs = {{kPredictionOutput, result}};
  return finished(std::move(graph));
}

}  // namespace ortrain
