#include "training/report/previews.h"

#include <algorithm>
#include <cmath>

#include "data/formats/encoders.h"
#include "data/output/writer.h"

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

}  // namespace

Previewer::Previewer(const SizeRules& sizes, Examples examples, bool classes, Shape crop, Predict predict)
    : sizes_(sizes),
      examples_(std::move(examples)),
      classes_(classes),
      crop_(std::move(crop)),
      predict_(std::move(predict)) {}

std::vector<Preview> Previewer::draw() {
  if (!sizes_.maps_images() || sizes_.model().inputs().front().spatial_rank() < 2) return {};
  std::vector<Preview> previews;
  const int64_t count = std::min(kMostPreviews, examples_.pairs.size());
  for (int64_t i = 0; i < count; ++i) {
    if (std::optional<Preview> preview = draw(i * examples_.pairs.size() / count))
      previews.push_back(std::move(*preview));
  }
  return previews;
}

Region Previewer::shown_box(const Shape& extent) const {
  Shape size = extent;
  for (size_t axis = 0; axis < size.size(); ++axis) {
    const int64_t largest =
        (size.size() == 2 ? kLargestSide : kLargestVolumeSide) + 2 * sizes_.relations()[axis].input_margin();
    size[axis] = std::min({size[axis], largest, crop_.empty() ? largest : crop_[axis]});
    if (!sizes_.plain_frame(extent)) size[axis] = std::min(extent[axis], sizes_.window().input[axis].size());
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
  data::Sample part = inputs_within(sample, box);
  part.target = data::window(sample.target, target_box);
  Batch batch = make_batch(sizes_, {part}, examples_.shared);
  const Raster image = batch.inputs[0];
  batch.inputs[0] = examples_.pairs.standardise(index, image);

  std::optional<Tensor> output = predict_(batch);
  if (!output) return std::nullopt;
  const Raster prediction(std::move(*output));
  const Region kept = frame_to_train_in(sizes_, shape_of(box)).kept;
  if (is_empty(kept) || prediction.shape() != batch.target.shape()) return std::nullopt;

  Region under = kept;
  for (size_t axis = 0; axis < under.size(); ++axis) {
    const AxisRelation relation = sizes_.relations()[axis];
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
