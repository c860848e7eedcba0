#include "training/report/previews.h"

#include <cmath>

#include "compiler/program/analysis.h"
#include "data/formats/encoders.h"
#include "data/output/writer.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

using data::Colour;
using data::Raster;
using Colours = std::vector<Colour>;

constexpr int64_t kMostPreviews = 3;
constexpr int64_t kLargestSide = 256;
constexpr int64_t kLargestVolumeSide = 64;

// Of a batch of one: a box of it, and of a volume the middle slice.
Raster picture_in(const Raster& batch, const Region& box) {
  const Raster part = data::window(data::slice(batch, 0), box);
  return box.size() == 3 ? data::slice(part, box[0].size() / 2) : part;
}

// Takes the values of `reference` to the range from 0 to 1, since 16-bit and float images often look black as they are.
std::function<Colours(const Tensor&)> stretch_for(const Tensor& reference) {
  const auto [low, high] = std::ranges::minmax(reference.floats());
  return [low = low, range = high > low ? high - low : 1](Tensor picture) {
    for (float& value : picture.floats()) value = (value - low) / range;
    Colours colours;
    const int64_t channels = picture.shape().back();
    for (int64_t at = 0; at < picture.size(); at += channels)
      colours.push_back(data::shown_colour(picture.floats().subspan(at, channels)));
    return colours;
  };
}

// Lays the colour of each pixel's class over `under`, or with none shows it alone.
Colours class_colours(const Tensor& probabilities, const Colours& under = {}) {
  const int64_t channels = probabilities.shape().back();
  const data::Classifier classify(channels, {.logits = false});
  Colours colours;
  for (int64_t pixel = 0; pixel * channels < probabilities.size(); ++pixel) {
    const int index = classify(&probabilities.floats()[pixel * channels]);
    colours.push_back(under.empty() ? data::class_colour(index) : data::tinted(under[pixel], index));
  }
  return colours;
}

Preview side_by_side(const std::string& name, const Tensor& image, const Tensor& truth, Tensor prediction,
                     bool classes) {
  Preview preview{name, truth.shape()[0], truth.shape()[1]};
  const auto add = [&](const char* title, const Colours& colours) {
    preview.panels.push_back({title, data::png_bytes(colours, preview.width)});
  };
  const Colours shown = stretch_for(image)(image);
  add("Image", shown);
  if (classes) {
    add("Truth", class_colours(truth));
    add("Prediction", class_colours(prediction));
    add("Overlay", class_colours(prediction, shown));
    return preview;
  }
  const auto like_truth = stretch_for(truth);
  add("Truth", like_truth(truth));
  add("Prediction", like_truth(prediction));
  for (int64_t i = 0; i < truth.size(); ++i)
    prediction.floats()[i] = std::abs(prediction.floats()[i] - truth.floats()[i]);
  add("Error, stretched", stretch_for(prediction)(prediction));
  return preview;
}

// What a device's arena may take without raising the run's peak, while the optimiser's state waits outside it.
std::vector<int64_t> room_beside(const Plan& training) {
  std::vector<int64_t> room;
  for (int device = 0; device < std::ssize(training.devices); ++device) {
    const DevicePlan& plan = training.devices[device];
    const int64_t state = memory_use(*training.program, device).alive[0][static_cast<int>(BufferRole::optimizer_state)];
    room.push_back(std::max(plan.planned_bytes - state, std::min(plan.budget_bytes, 16 * kMiB)));
  }
  return room;
}

}  // namespace

Previewer::Previewer(Engine& engine, Examples examples, const Loss& loss, Shape crop, const Plan& training)
    : engine_(engine),
      examples_(std::move(examples)),
      classes_(loss.wants_classes()),
      crop_(std::move(crop)),
      steps_(
          engine,
          [&engine, link = classes_ ? std::optional(loss) : std::nullopt](const InferenceShape& shape) {
            return inference_graph(engine.model(), shape, link);
          },
          true, room_beside(training)) {}

std::vector<Preview> Previewer::draw() {
  const bool alone =
      std::ranges::all_of(engine_.backend().devices(), [](const DeviceInfo& device) { return device.rank == 0; });
  if (!alone || !engine_.geometry().maps_images() || engine_.model().inputs().front().spatial_rank() < 2) return {};
  std::vector<Preview> previews;
  const int64_t count = std::min(kMostPreviews, examples_.pairs.size());
  for (int64_t i = 0; i < count; ++i) {
    if (std::optional<Preview> preview = draw(i * examples_.pairs.size() / count))
      previews.push_back(std::move(*preview));
  }
  return previews;
}

Region Previewer::shown_box(const Shape& extent) const {
  const SizeRules& geometry = engine_.geometry();
  Shape size = extent;
  for (size_t axis = 0; axis < size.size(); ++axis) {
    const int64_t largest =
        (size.size() == 2 ? kLargestSide : kLargestVolumeSide) + 2 * geometry.relations()[axis].input_margin();
    size[axis] = std::min({size[axis], largest, crop_.empty() ? largest : crop_[axis]});
    if (!geometry.plain_frame(extent)) size[axis] = std::min(extent[axis], geometry.window().input[axis].size());
  }
  Region box;
  for (size_t axis = 0; axis < size.size(); ++axis)
    box.push_back({(extent[axis] - size[axis]) / 2, (extent[axis] - size[axis]) / 2 + size[axis]});
  return box;
}

std::optional<Preview> Previewer::draw(int64_t index) {
  const data::Sample sample = examples_.pairs.plain_sample(index);
  const Shape extent = sample.input.extent();
  const int64_t factor = data::magnification(extent, sample.target.extent());
  if (factor == 0) return std::nullopt;
  const Region box = shown_box(extent);
  Region target_box = box;
  for (Range& range : target_box) range = {range.begin * factor, range.end * factor};
  std::vector<InputSamples> further = further_samples(examples_.further, {index});
  for (InputSamples& input : further) {
    if (!input.samples.empty() && input.samples[0].extent() == extent)
      input.samples[0] = data::window(input.samples[0], box);
  }
  Batch batch =
      make_batch(engine_, {{data::window(sample.input, box), data::window(sample.target, target_box)}}, further);
  const Raster image = batch.inputs[0];
  batch.inputs[0] = examples_.pairs.standardise(index, image);

  std::optional<Step> step;
  try {
    step = steps_.get({.inputs = batch.shape().inputs});
  } catch (const Error&) {
    return std::nullopt;  // One sample may not suit the budget or the strategy, and the run matters more.
  }
  const Raster prediction(
      engine_.finish(engine_.start(*step, batch.run_inputs(engine_.model()))).at(kPredictionOutput));
  const Region kept = frame_to_train_in(engine_, shape_of(box)).kept;
  if (is_empty(kept) || prediction.shape() != batch.target.shape()) return std::nullopt;

  Region under = kept;
  for (size_t axis = 0; axis < under.size(); ++axis) {
    const AxisRelation relation = engine_.geometry().relations()[axis];
    const auto on_input = [&](int64_t position) {
      return ceil_div((position + relation.margin) * relation.down, relation.up);
    };
    under[axis] = {on_input(kept[axis].begin), on_input(kept[axis].end)};
  }
  const Raster truth = picture_in(batch.target, kept);
  return side_by_side(std::filesystem::path(examples_.pairs.name(index)).filename().string(),
                      data::resized(picture_in(image, under), truth.extent(), data::Interpolation::nearest).read(),
                      truth.read(), picture_in(prediction, kept).read(), classes_);
}

}  // namespace ortrain
