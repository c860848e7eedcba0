#include "training/feed/batch.h"

#include <numeric>

#include "data/sampling/batches.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

using data::Raster;
using data::Sample;

// Brings a target as large as its image to the scale of the model's output.
Sample at_output_scale(Sample sample, const std::vector<AxisRelation>& axes) {
  Shape extent = sample.input.extent();
  if (sample.target.extent() != extent) return sample;
  for (size_t axis = 0; axis < extent.size(); ++axis) extent[axis] = axes[axis].scaled(extent[axis]);
  if (extent == sample.target.extent()) return sample;
  sample.target = data::resized(sample.target, extent, data::Interpolation::nearest);
  if (sample.weight) sample.weight = data::resized(sample.weight, extent, data::Interpolation::nearest);
  return sample;
}

// Whether the target lies over the whole image, as opposed to having the size of the model's output already.
bool covers_image(const Sample& sample, const std::vector<AxisRelation>& axes) {
  const Shape image = sample.input.extent();
  const Shape target = sample.target.extent();
  for (size_t axis = 0; axis < image.size(); ++axis) {
    if (target[axis] != axes[axis].scaled(image[axis])) return false;
  }
  return true;
}

void require_matching_size(const Sample& sample, const SizeRules& sizes) {
  const Shape image = sample.input.extent();
  const std::optional<Frame> frame = sizes.plain_frame(image);
  if (frame && shape_of(frame->kept) == sample.target.extent()) return;
  fail("a target of size {} belongs to an image of size {}, but has neither that size nor that of the model's output.",
       to_string(sample.target.extent()), to_string(image));
}

// `corner` is where the frame's input begins in the images.
Batch batch_in_frame(const SizeRules& sizes, std::vector<Sample> samples, const std::vector<InputSamples>& further,
                     const Frame& frame, const Shape& corner) {
  Region target_box;
  if (sizes.maps_images()) {
    const std::vector<AxisRelation> axes = sizes.relations();
    Shape offset(axes.size());
    for (Sample& sample : samples) {
      if (sample.target.extent() != frame.output) sample = at_output_scale(sample, axes);
      const bool covers = covers_image(sample, axes);
      if (!covers) require_matching_size(sample, sizes);
      for (size_t axis = 0; axis < axes.size(); ++axis) {
        offset[axis] = floor_div(corner[axis] * axes[axis].up, axes[axis].down) + (covers ? axes[axis].margin : 0);
      }
    }
    target_box = shifted(whole(frame.output), offset);
  }
  std::vector<Raster> images;
  for (const Sample& sample : samples) images.push_back(sample.input);
  const Sample collated = data::collate(samples, data::largest_extent(samples), target_box,
                                        sizes.model().outputs().front().example.empty());
  const std::vector<Region> boxes(samples.size(), shifted(frame.input, corner));
  return {stack_inputs(sizes.model(), images, further, boxes), collated.target, collated.weight, std::ssize(samples)};
}

}  // namespace

int64_t batch_size(int64_t wanted, int64_t samples) {
  if (wanted < 1) fail("--batch must be at least 1.");
  return std::min(wanted, samples);
}

BatchShape Batch::shape() const {
  BatchShape shape{.has_counted = static_cast<bool>(counted)};
  for (const Raster& input : inputs) shape.inputs.push_back(input.shape());
  if (target) shape.target = target.shape();
  return shape;
}

RunInputs Batch::run_inputs(const Model& model) const {
  RunInputs named{.rasters = {{kTargetInput, target}, {kCountedInput, counted}}};
  for (size_t i = 0; i < inputs.size(); ++i) named.rasters[model.inputs()[i].name] = inputs[i];
  return named;
}

std::vector<InputSamples> further_samples(const std::vector<FurtherInput>& further,
                                          const std::vector<int64_t>& indices) {
  std::vector<InputSamples> inputs;
  for (const FurtherInput& input : further) {
    inputs.push_back({.shared = input.shared});
    if (!input.samples) continue;
    for (const int64_t index : indices) inputs.back().samples.push_back(input.samples->sample(index).input);
  }
  return inputs;
}

std::vector<Raster> stack_inputs(const Model& model, const std::vector<Raster>& first,
                                 const std::vector<InputSamples>& further, const std::vector<Region>& boxes) {
  const auto stack = [&](std::vector<Raster> samples, const Port& port) {
    for (size_t i = 0; i < samples.size(); ++i) {
      const bool is_like_first = port.is_image() && samples[i].extent() == first[i].extent();
      if (!boxes[i].empty() && is_like_first) samples[i] = data::window(samples[i], boxes[i]);
      if (samples[i].shape() != samples.front().shape()) {
        fail("samples of the input '{}' are both {} and {}, and cannot share a batch. Use --batch 1.", port.name,
             to_string(samples.front().shape()), to_string(samples[i].shape()));
      }
    }
    return data::stacked(std::move(samples));
  };
  std::vector<Raster> inputs = {stack(first, model.inputs().front())};
  for (const InputSamples& input : further) {
    inputs.push_back(input.shared ? input.shared : stack(input.samples, model.inputs()[inputs.size()]));
  }
  return inputs;
}

Frame frame_to_train_in(const SizeRules& sizes, const Shape& extent) {
  if (!sizes.model().inputs().front().is_image()) return {};
  if (const std::optional<Frame> frame = sizes.plain_frame(extent)) return *frame;
  fail("an image is {0}, but {1}. Use --crop {2} or --resize {2}, or export the model with free sizes.",
       to_string(extent), sizes.why_baked_in(), to_string(shape_of(sizes.window().input)));
}

Batch make_batch(const SizeRules& sizes, const std::vector<Sample>& samples, const std::vector<InputSamples>& further) {
  const Frame frame = frame_to_train_in(sizes, data::largest_extent(samples));
  return batch_in_frame(sizes, samples, further, frame, Shape(frame.input.size()));
}

Batch whole_batch(const SizeRules& sizes, const Examples& examples) {
  std::vector<int64_t> indices(examples.pairs.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::vector<Sample> samples;
  for (const int64_t index : indices) samples.push_back(examples.pairs.sample(index));
  return make_batch(sizes, samples, further_samples(examples.further, indices));
}

std::vector<Batch> make_tiled_batches(const SizeRules& sizes, const std::vector<Sample>& samples,
                                      const std::vector<InputSamples>& further) {
  const Shape extent = data::largest_extent(samples);
  if (!sizes.maps_images() || sizes.plain_frame(extent)) return {make_batch(sizes, samples, further)};
  const Frame window = sizes.window();
  const std::vector<AxisRelation> axes = sizes.relations();
  std::vector<std::vector<int64_t>> positions(extent.size());
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    const int64_t stride = std::max<int64_t>(window.output[axis] * axes[axis].down / axes[axis].up, 1);
    for (int64_t at = 0; at < extent[axis]; at += stride) positions[axis].push_back(at - axes[axis].input_margin());
  }
  std::vector<Batch> batches;
  for (const Shape& corner : grid(positions)) {
    batches.push_back(batch_in_frame(sizes, samples, further, window, corner));
    // The samples are counted once.
    if (batches.size() > 1) batches.back().samples = 0;
  }
  return batches;
}

}  // namespace ortrain
