#include "training/step/step_graph.h"

#include <algorithm>

#include "ops/movement.h"
#include "ops/reduce.h"
#include "runtime/error.h"
#include "training/step/geometry.h"

namespace ortrain {
namespace {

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
         shown(given), port.name, shown(expected));
  }
  const int batch_axis = output.per_sample && !given.empty() ? 0 : kNoAxis;
  const int row_axis = port.is_image() && given == expected ? 1 : kNoAxis;
  const ValueId values = graph.add_input(kTargetInput, {given}, batch_axis, row_axis);
  Target target{.values = with_class_axis(graph, reshape(graph, values, expected))};
  const auto add_channel = [&](const char* name) {
    const auto one_channel = [](Shape shape) {
      shape.back() = 1;
      return shape;
    };
    return reshape(graph, graph.add_input(name, {one_channel(given)}, batch_axis, row_axis),
                   one_channel(graph.shape(target.values)));
  };
  if (batch.has_counted) target.counted = add_channel(kCountedInput);
  if (batch.has_weights) target.weights = add_channel(kWeightsInput);
  return target;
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
  const auto resized = [&](ValueId x) { return x == kNoValue ? x : stretched(graph, x, extent, Stretch::nearest); };
  return {resized(target.values), resized(target.counted), resized(target.weights)};
}

struct Supervision {
  Prediction prediction;  // Of the first output.
  Target target;
  BatchLoss loss;
};

Supervision supervise(const Port& port, BoundModel& bound, const BatchShape& shape, const Objective& objective) {
  Graph& graph = bound.graph;
  graph.layer = "loss";
  const std::vector<double> weights = objective.output_weights.empty() ? std::vector{1.0} : objective.output_weights;
  if (weights.size() > bound.outputs.size()) {
    fail("--output-weights has {} numbers, but there are {} outputs.", weights.size(), bound.outputs.size());
  }
  if (!(std::ranges::min(weights) >= 0 && std::ranges::max(weights) > 0))
    fail("--output-weights may not be negative, or all 0.");
  Supervision result{prediction_of(graph, bound.outputs.front(), objective.loss),
                     add_target(graph, port, bound.outputs.front(), shape)};
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    const Prediction prediction = i == 0 ? result.prediction : prediction_of(graph, bound.outputs[i], objective.loss);
    const Target target = i == 0 ? result.target : at_size_of(graph, result.target, bound.outputs[i]);
    add_loss(graph, objective.loss, prediction, target, result.loss, weights[i], port.to_users());
  }
  return result;
}

BatchLoss supervise_and_score(const Port& port, BoundModel& bound, const BatchShape& shape, const Objective& objective,
                              Detail detail) {
  const Supervision supervision = supervise(port, bound, shape, objective);
  bound.graph.layer = "metrics";
  output_loss(bound.graph, supervision.loss, supervision.target);
  if (objective.loss.wants_classes()) {
    output_class_sums(bound.graph, supervision.prediction, supervision.target, detail);
  } else if (port.is_image()) {
    output_squared_error(bound.graph, supervision.prediction, supervision.target, detail);
  }
  return supervision.loss;
}

// Where there is no other output to take it on.
Objective on_first_output(const Objective& objective) { return {.loss = objective.loss}; }

Graph finished(Graph graph) {
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace

Graph training_graph(const Model& model, const BatchShape& shape, const Objective& objective, Mode mode,
                     const OptimizerOptions& optimizer, bool scale_loss) {
  BoundModel bound = model.bind(shape.inputs, mode);
  const BatchLoss loss = supervise_and_score(model.outputs().front(), bound, shape, objective, Detail::sums);
  if (add_optimizer(bound.graph, loss.value, bound.trainable, optimizer, scale_loss, loss.mass) == 0) {
    fail(
        "there is nothing to train: the loss depends on no weight that is not frozen. `ortrain inspect` tells which "
        "tensors train, and --unfreeze adds others.");
  }
  return finished(std::move(bound.graph));
}

Graph evaluation_graph(const Model& model, const BatchShape& shape, const Objective& objective, const Mixture& mixture,
                       Detail detail) {
  const bool mixes = !mixture.is_plain();
  BoundModel bound = bind_mixed(model, shape.inputs, mixture,
                                mixes && objective.loss.wants_classes() ? std::optional(objective.loss) : std::nullopt);
  Graph& graph = bound.graph;
  if (BoundOutput& first = bound.outputs.front(); !shape.kept.empty()) {
    if (objective.loss.wants_classes()) require_softmax_over_classes(first);
    first = output_of(graph, stretched(graph, first.value, spatial_extent(*shape.target), Stretch::linear, shape.kept),
                      first.head);
  }
  const bool stands_alone = mixes || !shape.kept.empty();
  supervise_and_score(model.outputs().front(), bound, shape, stands_alone ? on_first_output(objective) : objective,
                      detail);
  return finished(std::move(graph));
}

Graph scoring_graph(const Port& port, Head head, const BatchShape& shape, const Objective& objective, Detail detail) {
  BoundModel bound;
  bound.outputs = {
      output_of(bound.graph, bound.graph.add_input(kPredictionOutput, {shape.inputs.front()}, 0, 1), head)};
  supervise_and_score(port, bound, shape, on_first_output(objective), detail);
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
  const ValueId loss = shape.target ? supervise(model.outputs().front(), bound, shape, objective).loss.value
                                    : sum_all(graph, first.value);
  const ValueId gradient =
      differentiate(graph, loss, {bound.inputs.front()}, graph.add_input(kLossScaleInput, {})).front();
  if (gradient == kNoValue) fail("the model's output '{}' has no gradient by its input.", first.name);
  graph.outputs = {{kLossOutput, loss}, {kGradientOutput, gradient}};
  return finished(std::move(graph));
}

Graph inference_graph(const Model& model, const InferenceShape& shape, const std::optional<Loss>& probabilities_of,
                      const Mixture& mixture) {
  BoundModel bound = bind_mixed(model, shape.inputs, mixture, probabilities_of);
  Graph& graph = bound.graph;
  ValueId result = bound.outputs.front().value;
  if (!shape.stretch_to.empty()) result = stretched(graph, result, shape.stretch_to, Stretch::linear, shape.kept);
  graph.outputs = {{kPredictionOutput, result}};
  return finished(std::move(graph));
}

}  // namespace ortrain
