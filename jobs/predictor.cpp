#include "jobs/predictor.h"

#include <algorithm>
#include <utility>

#include "data/sampling/batches.h"
#include "training/step/finite.h"

namespace ortrain {
namespace {

// Passes on what is finite. Without a writer, as in a process that does not lead, it takes nothing.
class CheckedWriter final : public data::Writer {
 public:
  CheckedWriter(std::shared_ptr<data::Writer> writer, std::string name)
      : writer_(std::move(writer)), name_(std::move(name)) {}

  void write(const Region& region, const float* elements) override {
    if (!writer_) return;
    if (!is_finite({elements, static_cast<size_t>(element_count(region))})) {
      throw NotFinite(text(
          "the model's output for '{}' is not finite. Check the range of the image, and the model's weights.", name_));
    }
    writer_->write(region, elements);
  }
  std::vector<std::string> finish() override { return writer_ ? writer_->finish() : std::vector<std::string>(); }

 private:
  std::shared_ptr<data::Writer> writer_;
  std::string name_;
};

// Hands each sample's part of a batch, without its padding, to that sample's writer.
OutputSink by_sample(std::vector<std::shared_ptr<data::Writer>> writers, Region kept) {
  kept.insert(kept.begin(), Range{});
  return [writers = std::move(writers), kept](const std::string&, const Region& region, const void* elements) {
    Region sample = kept;
    for (int64_t i = region.front().begin; i < region.front().end; ++i) {
      sample.front() = {i, i + 1};
      data::write_part(*writers[i], sample, region, static_cast<const float*>(elements), true);
    }
  };
}

}  // namespace

Predictor::Predictor(Engine& engine, const data::ImageSet& items, const Recipe& recipe, const Usage& usage,
                     PredictionKind kind, Destination& destination, Demands& demands)
    : engine_(engine),
      items_(items),
      recipe_(recipe),
      usage_(usage),
      kind_(std::move(kind)),
      destination_(destination),
      inputs_(engine.model(), items, recipe.further, recipe.data.images),
      steps_(engine, [this](const InferenceShape& shape) {
        return inference_graph(engine_.model(), shape, kind_.probabilities_of, usage_.mixture());
      }) {
  // Results of one size from inputs of one size.
  std::vector<Shape> shapes;
  for (int64_t index = 0; index < std::ssize(items); ++index) {
    shapes.push_back(inputs_.sample(index, items[index].open()).input.shape());
    std::ranges::copy(items[index].extent(), std::back_inserter(shapes.back()));
  }
  groups_ = data::batches_of_one_size(shapes, batch_size(recipe.batch, destination.most_at_once()));
  std::vector<InferenceShape> runs;
  std::set<std::pair<Shape, size_t>> seen;
  for (const std::vector<int64_t>& group : groups_) {
    if (!seen.emplace(shapes[group.front()], group.size()).second) continue;
    const Group specimen = load(group);
    const bool slides = usage.window_for(specimen.extent(), kind_.covers_images).has_value();
    runs.push_back(slides ? slider_for(specimen, 0).shape_of_run(recipe.batch) : shape_of_run(specimen));
    int64_t bytes = slides ? slider_for(specimen, 0).held_bytes() : 0;
    for (const int64_t index : group) bytes += items[index].block_bytes;
    demands.add_host_bytes(bytes);
  }
  steps_.plan_ahead(runs, recipe.dry_run, demands);
}

void Predictor::run() {
  bool has_slid = false;
  for (const std::vector<int64_t>& indices : groups_) {
    if (engine_.agrees_to_stop()) throw Interrupted();
    const Group group = load(indices);
    require_in_range(group);
    if (!usage_.window_for(group.extent(), kind_.covers_images)) {
      InFlight started = start(group);
      retire();
      earlier_ = std::move(started);
      continue;
    }
    retire();
    if (!std::exchange(has_slid, true))
      engine_.observer().note(text("sliding a blended window, since {}", usage_.why_windows()));
    slide_over(group);
  }
  retire();
  for (const std::string& warning : destination_.finish()) engine_.observer().warn(warning);
}

Predictor::Group Predictor::load(const std::vector<int64_t>& indices) const {
  Group group{.indices = indices};
  for (const int64_t index : indices) {
    group.sources.push_back(items_[index].open());
    group.samples.push_back(inputs_.sample(index, group.sources.back()));
  }
  return group;
}

void Predictor::require_in_range(const Group& group) const {
  for (size_t i = 0; usage_.checks_range() && engine_.leads() && i < group.samples.size(); ++i) {
    usage_.require_in_range(data::all_of(data::survey_values(group.samples[i].input)),
                            text("'{}'", group.sources[i].name));
  }
}

Frame Predictor::frame_for(const Group& group) const {
  if (!engine_.model().inputs().front().is_image()) return {};
  const SizeRules& sizes = engine_.geometry();
  const Shape extent = group.extent();
  const std::optional<Frame> frame = kind_.covers_images ? sizes.covering_frame(extent) : sizes.plain_frame(extent);
  if (!frame) {
    fail("'{}' is {}, but {}. Use --resize {}.", group.sources.front().name, to_string(extent), sizes.why_baked_in(),
         to_string(shape_of(sizes.window().input)));
  }
  return *frame;
}

// Of the result, if --resize or --spacing is to be undone.
Shape Predictor::original_extent(const Group& group) const {
  Shape extent = items_[group.indices.front()].extent();
  if (!engine_.geometry().maps_images() || extent == group.extent()) return {};
  const std::vector<AxisRelation> axes = engine_.geometry().relations();
  for (size_t axis = 0; axis < extent.size(); ++axis) extent[axis] = axes[axis].scaled(extent[axis]);
  return extent;
}

SlidingWindow Predictor::slider_for(const Group& group, size_t member) const {
  return {engine_,
          group.samples[member],
          inputs_.shared(),
          *usage_.window_for(group.extent(), kind_.covers_images),
          recipe_.usage.overlap,
          original_extent(group)};
}

Batch Predictor::batch_of(const Group& group, const Frame& frame) const {
  return {
      stack_inputs(engine_.model(), group.samples, inputs_.shared(), std::vector(group.samples.size(), frame.input))};
}

InferenceShape Predictor::shape_of_run(const Group& group) const {
  const Frame frame = frame_for(group);
  InferenceShape shape{.inputs = batch_of(group, frame).shape().inputs, .stretch_to = original_extent(group)};
  if (!shape.stretch_to.empty()) shape.kept = frame.kept;
  return shape;
}

std::shared_ptr<data::Writer> Predictor::open_result(const Group& group, size_t member, const Shape& shape) {
  const data::Image& source = group.sources[member];
  return std::make_shared<CheckedWriter>(
      engine_.leads() ? destination_.open(group.indices[member], shape, source) : nullptr, source.name);
}

Predictor::InFlight Predictor::start(const Group& group) {
  const Frame frame = frame_for(group);
  const int64_t samples = std::ssize(group.indices);
  const Batch batch = batch_of(group, frame);
  const InferenceShape shape = shape_of_run(group);
  Step step = steps_.get(shape);
  step.is_interruptible = true;
  const Shape output = step.outputs.at(kPredictionOutput).shape;
  if (output.empty() || output.front() != samples) return start_common(step, batch, output);

  Region kept = whole(Shape(output.begin() + 1, output.end()));
  if (engine_.geometry().maps_images() && shape.stretch_to.empty()) std::ranges::copy(frame.kept, kept.begin());
  Writers writers;
  for (int64_t i = 0; i < samples; ++i) writers.push_back(open_result(group, i, shape_of(kept)));
  return {engine_.start(step, batch.run_inputs(engine_.model()), by_sample(writers, kept)), writers, samples};
}

Predictor::InFlight Predictor::start_common(const Step& step, const Batch& batch, const Shape& output) {
  if (groups_.size() > 1) {
    fail(
        "the model's output is {} for a whole batch, not one result a sample. Give samples of one size and --batch {}.",
        to_string(output), items_.size());
  }
  const auto writer =
      std::make_shared<CheckedWriter>(engine_.leads() ? destination_.open_common(output) : nullptr, "the batch");
  const auto write = [writer](const std::string&, const Region& region, const void* elements) {
    writer->write(region, static_cast<const float*>(elements));
  };
  return {engine_.start(step, batch.run_inputs(engine_.model()), write), {writer}, std::ssize(items_)};
}

void Predictor::slide_over(const Group& group) {
  for (size_t i = 0; i < group.indices.size(); ++i) {
    const SlidingWindow slider = slider_for(group, i);
    const auto writer = open_result(group, i, slider.output_shape());
    slider.run(steps_, recipe_.batch, true,
               [&](const Region& region, const float* rows) { writer->write(region, rows); });
    finish({writer}, 1);
  }
}

void Predictor::finish(const Writers& writers, int64_t items) {
  for (const auto& writer : writers) {
    for (const std::string& warning : writer->finish()) engine_.observer().warn(warning);
  }
  engine_.observer().progress("predicting", done_ += items, std::ssize(items_));
}

void Predictor::retire() {
  if (!earlier_) return;
  engine_.session().wait(earlier_->run);
  finish(earlier_->writers, earlier_->items);
  earlier_.reset();
}

}  // namespace ortrain
