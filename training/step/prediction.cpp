#include "training/step/prediction.h"

#include <algorithm>
#include <numeric>

#include "ops/movement.h"
#include "ops/resample.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// The link that the output ends in, or else the one that the task and the loss imply.
Link link_of(Head head, int64_t channels, const Loss& loss) {
  if (head != Head::none) return head == Head::sigmoid ? Link::sigmoid : Link::softmax;
  const bool stand_alone = (loss.task == data::Task::labels || loss.has(LossKind::bce)) && !loss.has(LossKind::ce);
  return channels == 1 || stand_alone ? Link::sigmoid : Link::softmax;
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

// Bit i of `axes` stands for spatial axis i.
ValueId mirrored(Graph& graph, ValueId x, unsigned axes) {
  const Shape shape = graph.shape(x);
  Resample::Maps maps(shape.size());
  for (size_t axis = 1; axis + 1 < shape.size(); ++axis) {
    if ((axes >> (axis - 1) & 1U) == 0) continue;
    std::vector<int64_t> sources(shape[axis]);
    std::iota(sources.rbegin(), sources.rend(), 0);
    maps[axis] = std::make_shared<const AxisMap>(AxisMap::picking(shape[axis], sources));
  }
  return resample(graph, x, std::move(maps));
}

BoundOutput as_probabilities(Graph& graph, const BoundOutput& output, const Loss& loss) {
  const Prediction prediction = prediction_of(graph, output, loss);
  return {.name = output.name,
          .value = reshape(graph, probabilities(graph, prediction), graph.shape(output.value)),
          .head = prediction.link == Link::sigmoid ? Head::sigmoid : Head::softmax,
          .logits = output.logits,
          .per_sample = output.per_sample};
}

}  // namespace

ValueId with_class_axis(Graph& graph, ValueId x) {
  const Shape shape = graph.shape(x);
  return shape.size() >= 2 ? x : reshape(graph, x, {element_count(shape), 1});
}

Prediction prediction_of(Graph& graph, const BoundOutput& output, const Loss& loss) {
  if (loss.wants_classes()) require_softmax_over_classes(output);
  const ValueId values = with_class_axis(graph, output.value);
  const int64_t channels = graph.shape(values).back();
  const Link link = link_of(output.head, channels, loss);
  const bool excludes = channels > 1 && (loss.task ? loss.task != data::Task::labels : link == Link::softmax);
  return {values, with_class_axis(graph, output.logits), link, excludes};
}

BoundOutput output_of(Graph& graph, ValueId values, Head head) {
  BoundOutput output{.value = values, .head = head, .logits = values};
  const auto log = [](Scalar share) { return maximum(share, 1e-30).apply(Opcode::log); };
  if (head == Head::softmax) output.logits = map(graph, {values}, [&](Scalars p) { return log(p[0]); });
  if (head == Head::sigmoid)
    output.logits = map(graph, {values}, [&](Scalars p) { return log(p[0]) - log(maximum(1 - p[0], 1e-7)); });
  return output;
}

BoundModel bind_mixed(const Model& model, const std::vector<Shape>& shapes, const Mixture& mixture,
                      const std::optional<Loss>& probabilities_of) {
  BoundModel bound = model.bind(shapes);
  Graph& graph = bound.graph;
  graph.layer = bound.outputs.front().name;
  const auto finished = [&](const BoundOutput& output) {
    return probabilities_of ? as_probabilities(graph, output, *probabilities_of) : output;
  };
  const BoundOutput own = bound.outputs.front() = finished(bound.outputs.front());
  if (mixture.is_plain()) return bound;

  const unsigned mirrorings = mixture.mirrors ? 1U << model.inputs().front().spatial_rank() : 1;
  ValueId sum = own.value;
  const auto include = [&](const BoundOutput& output, unsigned axes) {
    if (graph.shape(output.value) != graph.shape(sum)) {
      fail("a model of the --ensemble gives {}, but the first gives {}. Use models of one kind.",
           to_string(graph.shape(output.value)), to_string(graph.shape(sum)));
    }
    const ValueId value = finished(output).value;
    sum = add(graph, sum, model.outputs().front().is_image() ? mirrored(graph, value, axes) : value);
  };
  for (unsigned axes = 0; axes < mirrorings; ++axes) {
    std::vector<ValueId> inputs = bound.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (model.inputs()[i].is_image()) inputs[i] = mirrored(graph, inputs[i], axes);
    }
    if (axes != 0) include(embed(graph, model.bind(shapes), inputs), axes);
    for (const auto& member : mixture.members) include(member->add_to(graph, inputs), axes);
  }
  bound.outputs = {output_of(graph, scale(graph, sum, 1.0 / mirrorings / (1.0 + mixture.members.size())), own.head)};
  bound.outputs.front().name = own.name;
  bound.outputs.front().per_sample = own.per_sample;
  return bound;
}

ValueId stretched(Graph& graph, ValueId x, const Shape& extent, Stretch how, const Region& kept) {
  Region part = whole(graph.shape(x));
  std::ranges::copy(kept, part.begin() + 1);
  Resample::Maps maps(part.size());
  for (size_t axis = 1; axis <= extent.size(); ++axis) {
    const auto make_map = how == Stretch::nearest ? nearest_map : linear_map;
    maps[axis] = std::make_shared<const AxisMap>(make_map(part[axis].size(), extent[axis - 1]));
  }
  return resample(graph, crop(graph, x, part), std::move(maps));
}

}  // namespace ortrain
