#include "jobs/evaluator.h"

#include <algorithm>
#include <utility>

#include "data/sampling/batches.h"
#include "training/step/finite.h"

namespace ortrain {
namespace {

// What a mixture of classifiers gives is probabilities.
std::optional<Loss> mixed_as(const Usage& usage, const Loss& loss) {
  return !usage.mixture().is_plain() && loss.wants_classes() ? std::optional(loss) : std::nullopt;
}

Head head_of(const Model& model, const std::optional<Loss>& probabilities_of) {
  std::vector<Shape> shapes;
  for (const Port& port : model.inputs()) shapes.push_back(port.example);
  return bind_mixed(model, shapes, {}, probabilities_of).outputs.front().head;
}

}  // namespace

Evaluator::Evaluator(Engine& engine, OpenData data, const Recipe& recipe, const Usage& usage, Demands& demands)
    : engine_(engine),
      data_(std::move(data)),
      recipe_(recipe),
      usage_(usage),
      validates_(recipe.command == kTrain),
      detail_(validates_ && !recipe.out.empty() && engine.geometry().maps_images() ? Detail::cases : Detail::sums),
      steps_(
          engine,
          [this](const BatchShape& shape) {
            return evaluation_graph(engine_.model(), shape, recipe_.objective, usage_.mixture(), detail_);
          },
          validates_),
      window_steps_(
          engine,
          [this](const InferenceShape& shape) {
            return inference_graph(engine_.model(), shape, mixed_as(usage_, recipe_.objective.loss), usage_.mixture());
          },
          validates_),
      scoring_steps_(
          engine,
          [this](const BatchShape& shape) {
            const Head head = head_of(engine_.model(), mixed_as(usage_, recipe_.objective.loss));
            return scoring_graph(engine_.model().outputs().front(), head, shape, recipe_.objective, detail_);
          },
          true) {
  std::vector<BatchShape> shapes;
  std::vector<InferenceShape> windows;
  const auto note = [](auto& known, auto shape) {
    if (std::ranges::count(known, shape) == 0) known.push_back(std::move(shape));
  };
  for (const std::vector<int64_t>& indices : groups_of(data_.examples.pairs)) {
    const Group group = load(data_.examples, indices);
    if (!group.window) {
      note(shapes, batch_of(group).shape());
      continue;
    }
    const SlidingWindow slider = slider_for(group, 0);
    note(windows, slider.shape_of_run(recipe.batch));
    demands.add_host_bytes(2 * slider.held_bytes());
  }
  steps_.plan_ahead(shapes, recipe.dry_run, demands);
  window_steps_.plan_ahead(windows, recipe.dry_run, demands);
}

std::vector<std::vector<int64_t>> Evaluator::groups_of(const data::Dataset& pairs) const {
  std::vector<Shape> extents;
  for (int64_t index = 0; index < pairs.size(); ++index) {
    extents.push_back(pairs.extent(index));
    std::ranges::copy(pairs.at(index).target.shape, std::back_inserter(extents.back()));
  }
  // The user's own loss has no sums that add up over batches, so each sample gets its own.
  const bool one_by_one = recipe_.objective.loss.has(LossKind::own);
  return data::batches_of_one_size(extents, one_by_one     ? 1
                                            : data_.stream ? INT64_MAX
                                                           : batch_size(recipe_.batch, INT64_MAX));
}

Evaluator::Group Evaluator::load(const Examples& examples, const std::vector<int64_t>& indices) const {
  const data::Dataset& pairs = examples.pairs;
  const Shape extent = pairs.extent(indices.front());
  Group group{.shared = examples.shared,
              .is_resampled = engine_.geometry().maps_images() && extent != pairs.at(indices.front()).image.extent()};
  group.window = usage_.window_for(extent, group.is_resampled);
  for (const int64_t index : indices) {
    group.samples.push_back(group.is_resampled ? pairs.scoring_sample(index) : pairs.sample(index));
    group.names.push_back(pairs.name(index));
  }
  return group;
}

Batch Evaluator::batch_of(const Group& group) const {
  return (group.is_resampled ? make_stretched_batch : make_batch)(engine_.geometry(), group.samples, group.shared);
}

SlidingWindow Evaluator::slider_for(const Group& group, size_t member) const {
  const data::Sample& sample = group.samples[member];
  return {engine_,
          sample,
          group.shared,
          *group.window,
          recipe_.usage.overlap,
          group.is_resampled ? sample.target.extent() : Shape{}};
}

void Evaluator::for_each_group(const std::function<void(Group)>& visit) const {
  const auto visit_all = [&](const Examples& examples) {
    if (usage_.checks_range()) usage_.require_in_range(data::all_of(examples.pairs.survey().inputs), "the images");
    for (const std::vector<int64_t>& indices : groups_of(examples.pairs)) visit(load(examples, indices));
  };
  if (!data_.stream) return visit_all(data_.examples);
  while (const std::optional<Examples> examples = data_.stream()) visit_all(*examples);
}

NamedTensors Evaluator::finish(const PendingRun& run, const std::string& name) const {
  NamedTensors outputs = engine_.finish(run);
  if (!std::ranges::all_of(outputs, [](const auto& output) { return is_finite(output.second); })) {
    throw NotFinite(text("the model's output is not finite for the batch that begins with '{}'. {}", name,
                         validates_ ? kDiverged : "Check the range of the images, and the model's weights."));
  }
  return outputs;
}

// The blended rows are scored some at a time, since going from one program to another has its price.
Tally Evaluator::score_by_windows(const Group& group, size_t member) {
  constexpr size_t kElementsWorthARun = 1 << 21;
  const SlidingWindow slider = slider_for(group, member);
  const Shape shape = slider.output_shape();
  const data::Sample sample = with_target_extent(group.samples[member], {shape.begin(), shape.end() - 1});
  Tally tally;
  std::vector<float> waiting;
  int64_t first_row = 0;
  slider.run(window_steps_, recipe_.batch, !validates_, [&](const Region& rows, const float* elements) {
    waiting.insert(waiting.end(), elements, elements + element_count(rows));
    if (waiting.size() < kElementsWorthARun && rows.front().end < shape.front()) return;
    Region band = rows;
    band.front().begin = std::exchange(first_row, rows.front().end);
    const auto part_of = [&](const data::Raster& all) {
      return all ? data::with_axis(data::window(all, {band.front()}), 0) : all;
    };
    const Batch batch{{data::with_axis(data::Raster(Tensor(shape_of(band), std::exchange(waiting, {}))), 0)},
                      part_of(sample.target),
                      part_of(sample.weight),
                      1,
                      part_of(sample.weight_map)};
    RunInputs inputs = batch.run_inputs(engine_.model());
    inputs.rasters[kPredictionOutput] = batch.inputs.front();
    tally.add(finish(engine_.start(scoring_steps_.get(batch.shape()), std::move(inputs)), group.names[member]),
              band.front().begin == 0 ? 1 : 0);
  });
  return tally;
}

Scores Evaluator::run() {
  constexpr size_t kWorstShown = 8;
  Tally tally;
  std::vector<std::pair<std::string, double>> cases;
  int64_t done = 0;
  const auto count = [&](const std::string& name, const std::function<Tally()>& own_tally) {
    if (detail_ == Detail::cases)
      cases.emplace_back(std::filesystem::path(name).filename(), own_tally().scores().headline());
    if (!data_.stream) engine_.observer().progress("evaluating", ++done, data_.known_samples());
  };
  std::optional<std::pair<PendingRun, std::vector<std::string>>> earlier;
  const auto retire = [&] {
    if (!earlier) return;
    const auto [run, names] = *std::exchange(earlier, std::nullopt);
    const NamedTensors outputs = finish(run, names.front());
    tally.add(outputs, std::ssize(names));
    for (int64_t i = 0; i < std::ssize(names); ++i) count(names[i], [&] { return Tally::of_sample(outputs, i); });
  };
  for_each_group([&](Group group) {
    if (!validates_ && engine_.agrees_to_stop()) throw Interrupted();
    if (!group.window) {
      const Batch batch = batch_of(group);
      Step step = steps_.get(batch.shape());
      step.is_interruptible = !validates_;
      const PendingRun run = engine_.start(step, batch.run_inputs(engine_.model()));
      retire();
      earlier.emplace(run, std::move(group.names));
      return;
    }
    retire();
    for (size_t i = 0; i < group.samples.size(); ++i) {
      Tally own = score_by_windows(group, i);
      tally.add(own);
      count(group.names[i], [&] { return own; });
    }
  });
  retire();
  if (tally.is_empty()) fail("there is nothing to score: every pixel is ignored. Check --ignore-label and the masks.");
  Scores scores = tally.scores();
  std::ranges::stable_sort(cases, {}, &std::pair<std::string, double>::second);
  scores.worst.assign(cases.begin(), cases.begin() + std::min(cases.size(), kWorstShown));
  return scores;
}

}  // namespace ortrain
