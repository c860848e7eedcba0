#include "training/feed/batch.h"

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
  return with_target_extent(std::move(sample), extent);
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
Batch batch_in_frame(const SizeRules& sizes, std::vector<Sample> samples, const SharedInputs& shared,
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
  const Sample collated = data::collate(samples, data::largest_extent(samples), target_box,
                                        sizes.model().outputs().front().example.empty());
  const std::vector<Region> boxes(samples.size(), shifted(frame.input, corner));
  return {stack_inputs(sizes.model(), samples, shared, boxes), collated.target, collated.weight, std::ssize(samples),
          collated.weight_map};
}

}  // namespace

int64_t batch_size(int64_t wanted, int64_t samples) {
  if (wanted < 1) fail("--batch must be at least 1.");
  return std::min(wanted, samples);
}

BatchShape Batch::shape() const {
  BatchShape shape{.has_counted = static_cast<bool>(counted), .has_weights = static_cast<bool>(weights), .kept = kept};
  for (const Raster& input : inputs) shape.inputs.push_back(input.shape());
  if (target) shape.target = target.shape();
  return shape;
}

RunInputs Batch::run_inputs(const Model& model) const {
  RunInputs named{.rasters = {{kTargetInput, target}, {kCountedInput, counted}, {kWeightsInput, weights}}};
  for (size_t i = 0; i < inputs.size(); ++i) named.rasters[model.inputs()[i].name] = inputs[i];
  return named;
}

Sample inputs_within(const Sample& sample, const Region& box) {
  Sample part{.input = data::window(sample.input, box), .further = sample.further};
  const Shape extent = sample.input.extent();
  for (Raster& input : part.further) {
    if (!data::is_image_like(input, extent)) continue;
    Region scaled = box;
    for (size_t axis = 0; axis < box.size(); ++axis) {
      const int64_t begin = floor_div(box[axis].begin * input.shape()[axis], extent[axis]);
      scaled[axis] = {begin, begin + ceil_div(box[axis].size() * input.shape()[axis], extent[axis])};
    }
    input = data::window(input, scaled);
  }
  return part;
}

std::vector<Raster> stack_inputs(const Model& model, const std::vector<Sample>& samples, const SharedInputs& shared,
                                 const std::vector<Region>& boxes) {
  std::vector<std::vector<Raster>> of_input(1 + samples.front().further.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    const Sample part = inputs_within(samples[i], boxes[i]);
    of_input[0].push_back(part.input);
    for (size_t k = 0; k < part.further.size(); ++k) of_input[k + 1].push_back(part.further[k]);
  }
  std::vector<Raster> inputs;
  auto next = of_input.begin();
  for (const Port& port : model.inputs()) {
    if (!inputs.empty() && shared[inputs.size() - 1]) {
      inputs.push_back(shared[inputs.size() - 1]);
      continue;
    }
    for (const Raster& sample : *next) {
      if (sample.shape() == next->front().shape()) continue;
      fail("samples of the input '{}' are both {} and {}, and cannot share a batch. Use --batch 1.", port.name,
           to_string(next->front().shape()), to_string(sample.shape()));
    }
    inputs.push_back(data::stacked(std::move(*next++)));
  }
  return inputs;
}

Frame frame_to_train_in(const SizeRules& sizes, const Shape& extent) {
  if (!sizes.model().inputs().front().is_image()) return {};
  if (const std::optional<Frame> frame = sizes.plain_frame(extent)) return *frame;
  fail("an image is {0}, but {1}. Use --crop {2} or --resize {2}, or export the model with free sizes.",
       to_string(extent), sizes.why_baked_in(), to_string(shape_of(sizes.window().input)));
}

Batch make_batch(const SizeRules& sizes, const std::vector<Sample>& samples, const SharedInputs& shared) {
  const Frame frame = frame_to_train_in(sizes, data::largest_extent(samples));
  return batch_in_frame(sizes, samples, shared, frame, Shape(frame.input.size()));
}

Batch whole_batch(const SizeRules& sizes, const Examples& examples) {
  std::vector<Sample> samples;
  for (int64_t index = 0; index < examples.pairs.size(); ++index) samples.push_back(examples.pairs.sample(index));
  return make_batch(sizes, samples, examples.shared);
}

Batch make_stretched_batch(const SizeRules& sizes, const std::vector<Sample>& samples, const SharedInputs& shared) {
  const Shape extent = data::largest_extent(samples);
  const Frame frame = sizes.covering_frame(extent).value_or(frame_to_train_in(sizes, extent));
  const Sample collated = data::collate(samples);
  return {stack_inputs(sizes.model(), samples, shared, std::vector(samples.size(), frame.input)),
          collated.target,
          collated.weight,
          std::ssize(samples),
          collated.weight_map,
          frame.kept};
}

Sample with_target_extent(Sample sample, const Shape& extent) {
  for (Raster* raster : {&sample.target, &sample.weight, &sample.weight_map}) {
    if (*raster && raster->extent() != extent) *raster = data::resized(*raster, extent, data::Interpolation::nearest);
  }
  return sample;
}

}  // namespace ortrain
