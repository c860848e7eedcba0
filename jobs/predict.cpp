#include "jobs/predict.h"

#include <utility>

#include "data/sampling/batches.h"
#include "data/sampling/prefetch.h"
#include "jobs/sliding_window.h"
#include "runtime/error.h"
#include "training/feed/batch.h"

namespace ortrain {
namespace {

using Writers = std::vector<std::shared_ptr<data::Writer>>;

// Items of one size.
struct Group {
  std::vector<int64_t> indices;
  std::vector<data::Image> sources;
  std::vector<data::Raster> inputs;
  std::vector<InputSamples> further;
};

struct GroupInFlight {
  int64_t run = 0;
  Writers writers;
  int64_t items = 0;
};

// Hands each sample's part of a batch, without its padding, to that sample's writer.
OutputSink by_sample(Writers writers, Region kept) {
  kept.insert(kept.begin(), Range{});
  return [writers = std::move(writers), kept](const std::string&, const Region& region, const void* elements) {
    Region sample = kept;
    for (int64_t i = region.front().begin; i < region.front().end; ++i) {
      sample.front() = {i, i + 1};
      data::write_part(*writers[i], sample, region, static_cast<const float*>(elements), true);
    }
  };
}

class Predictor {
 public:
  Predictor(Engine& engine, const data::ImageSet& items, const PredictOptions& options, Destination& destination)
      : engine_(engine),
        items_(items),
        options_(options),
        destination_(destination),
        preparation_(preparation_for(engine, options.images)),
        batch_(batch_size(options.batch, std::ssize(items))),
        steps_(engine, [this](const InferenceShape& shape) { return graph_for(shape); }) {
    std::vector<std::string> names;
    std::vector<Shape> shapes;
    for (const data::Item& item : items) {
      names.push_back(item.stem());
      shapes.push_back(input().is_image() ? item.extent() : item.shape);
    }
    further_ = open_further_inputs(engine.model(), options.further_inputs, names, options.images);
    groups_ = data::batches_of_one_size(shapes, batch_);
  }

  void run() {
    data::Prefetcher<Group> loader([this](int64_t group) { return load(groups_[group]); }, 0, std::ssize(groups_), 1);
    while (!loader.done()) {
      if (engine_.observer().wants_stop()) throw Interrupted();
      const Group group = loader.next();
      if (const std::optional<Frame> frame = frame_for(group)) {
        GroupInFlight started = start(group, *frame);
        retire();
        earlier_ = std::move(started);
      } else {
        retire();
        slide_over(group);
      }
    }
    retire();
    tell(destination_.finish());
  }

 private:
  const Port& input() const { return engine_.model().inputs().front(); }
  const SizeRules& geometry() const { return engine_.geometry(); }

  Graph graph_for(const InferenceShape& shape) const {
    return inference_graph(engine_.model(), shape,
                           options_.probabilities ? std::optional(remembered_loss(engine_)) : std::nullopt);
  }

  void tell(const std::vector<std::string>& warnings) {
    for (const std::string& warning : warnings) engine_.observer().warn(warning);
  }

  void count(int64_t items) { engine_.observer().progress("predicting", done_ += items, std::ssize(items_)); }

  Group load(const std::vector<int64_t>& indices) const {
    Group group{.indices = indices, .further = further_samples(further_, indices)};
    for (const int64_t index : indices) {
      group.sources.push_back(items_[index].open());
      group.inputs.push_back(data::prepare(group.sources.back(), preparation_));
    }
    return group;
  }

  std::optional<Frame> frame_for(const Group& group) const {
    if (!input().is_image()) return Frame{};
    const Shape extent = group.inputs.front().extent();
    return options_.cover_images ? geometry().covering_frame(extent) : geometry().plain_frame(extent);
  }

  // Undoes --resize.
  Shape original_extent(const Group& group) const {
    Shape extent = items_[group.indices.front()].extent();
    if (!geometry().maps_images() || extent == group.inputs.front().extent()) return {};
    const std::vector<AxisRelation> axes = geometry().relations();
    for (size_t axis = 0; axis < extent.size(); ++axis) extent[axis] = axes[axis].scaled(extent[axis]);
    return extent;
  }

  GroupInFlight start(const Group& group, const Frame& frame) {
    const int64_t samples = std::ssize(group.indices);
    const Batch batch{stack_inputs(engine_.model(), group.inputs, group.further, std::vector(samples, frame.input))};
    InferenceShape shape{.inputs = batch.shape().inputs, .stretch_to = original_extent(group)};
    if (!shape.stretch_to.empty()) shape.kept = frame.kept;
    const Step step = steps_.get(shape);
    const Shape output = step.outputs.at(kPredictionOutput).shape;
    if (output.empty() || output.front() != samples) return start_common(step, batch, output);

    Region kept = whole(Shape(output.begin() + 1, output.end()));
    if (geometry().maps_images() && shape.stretch_to.empty()) std::ranges::copy(frame.kept, kept.begin());
    Writers writers;
    for (int64_t i = 0; i < samples; ++i) {
      writers.push_back(destination_.open(group.indices[i], shape_of(kept), group.sources[i]));
    }
    return {engine_.start(step, batch.run_inputs(engine_.model()), by_sample(writers, kept)), writers, samples};
  }

  GroupInFlight start_common(const Step& step, const Batch& batch, const Shape& output) {
    if (groups_.size() > 1) {
      fail(
          "the model's output is {} for a whole batch, not one result a sample. Give samples of one size and --batch "
          "{}.",
          to_string(output), items_.size());
    }
    const std::shared_ptr<data::Writer> writer = destination_.open_common(output);
    const auto write = [writer](const std::string&, const Region& region, const void* elements) {
      writer->write(region, static_cast<const float*>(elements));
    };
    return {engine_.start(step, batch.run_inputs(engine_.model()), write), {writer}, std::ssize(items_)};
  }

  void retire() {
    if (!earlier_) return;
    engine_.session().wait(earlier_->run);
    for (const auto& writer : earlier_->writers) tell(writer->finish());
    count(earlier_->items);
    earlier_.reset();
  }

  void slide_over(const Group& group) {
    const std::string window = to_string(shape_of(geometry().window().input));
    if (!geometry().maps_images() || !options_.images.resize.empty()) {
      fail("'{}' is {}, but {}. Use --resize {}.", group.sources.front().name, to_string(group.inputs.front().extent()),
           geometry().why_baked_in(), window);
    }
    if (!std::exchange(has_slid_, true)) {
      engine_.observer().note(text("sliding a blended window, since {}", geometry().why_baked_in()));
    }
    for (size_t i = 0; i < group.indices.size(); ++i) {
      const SlidingWindow slider(engine_, group.inputs[i], further_samples(further_, {group.indices[i]}),
                                 options_.overlap);
      const auto writer = destination_.open(group.indices[i], slider.output_shape(), group.sources[i]);
      slider.run(steps_, options_.batch.value_or(kDefaultBatch), *writer);
      tell(writer->finish());
      count(1);
    }
  }

  Engine& engine_;
  const data::ImageSet& items_;
  const PredictOptions& options_;
  Destination& destination_;
  data::Preparation preparation_;
  int64_t batch_;
  StepCache<InferenceShape> steps_;
  std::vector<FurtherInput> further_;
  std::vector<std::vector<int64_t>> groups_;

  std::optional<GroupInFlight> earlier_;
  int64_t done_ = 0;
  bool has_slid_ = false;
};

}  // namespace

void predict(Engine& engine, const data::ImageSet& items, const PredictOptions& options, Destination& destination) {
  if (!(options.overlap >= 0 && options.overlap <= 0.9)) fail("--overlap must be from 0 to 0.9.");
  Predictor(engine, items, options, destination).run();
}

}  // namespace ortrain
