#include "training/feed/training_feed.h"

#include "runtime/error.h"

namespace ortrain {
namespace {

data::Augmentation checked(const data::Augmentation& augmentation, const Port& input) {
  if (!augmentation.crop.empty() && std::ssize(augmentation.crop) != input.spatial_rank()) {
    fail("--crop {} has {} axes, but the model's input has {}.", to_string(augmentation.crop), augmentation.crop.size(),
         input.spatial_rank());
  }
  return augmentation;
}

}  // namespace

TrainingFeed::TrainingFeed(const Engine& engine, const Examples& examples, const TrainOptions& options)
    : engine_(engine),
      examples_(examples),
      batch_size_(ortrain::batch_size(options.batch, examples.pairs.size())),
      accumulate_(options.optimizer.accumulate),
      batches_(examples.pairs, batch_size_, checked(options.augmentation, engine.model().inputs().front()),
               options.seed) {
  data::Augmentation geometry_only = options.augmentation;
  geometry_only.brightness = geometry_only.contrast = geometry_only.noise = 0;
  for (size_t i = 0; i < examples.further.size(); ++i) {
    const std::optional<data::Dataset>& samples = examples.further[i].samples;
    if (samples && engine.model().inputs()[i + 1].is_image() && samples->extent(0) == examples.pairs.extent(0)) {
      further_images_.try_emplace(i, *samples, batch_size_, geometry_only, options.seed);
    }
  }
}

int64_t TrainingFeed::first_batch_of(int64_t step) const {
  return step / steps_per_epoch() * batches_.per_epoch() + step % steps_per_epoch() * accumulate_;
}

int64_t TrainingFeed::largest_batch() const {
  std::vector<int64_t> pixels;
  for (int64_t number = 0; number < batches_.per_epoch(); ++number) {
    pixels.push_back(element_count(batches_.extent(number)) * std::ssize(batches_.indices(number)));
  }
  return std::ranges::max_element(pixels) - pixels.begin();
}

TrainingBatch TrainingFeed::load(int64_t number) const {
  std::vector<InputSamples> further = further_samples(examples_.further, batches_.indices(number));
  for (const auto& [position, batches] : further_images_) {
    further[position].samples.clear();
    for (const data::Sample& sample : batches.samples(number)) further[position].samples.push_back(sample.input);
  }
  TrainingBatch result{make_batch(engine_, batches_.samples(number), further), number};

  const int64_t step = number / batches_.per_epoch() * steps_per_epoch() + number % batches_.per_epoch() / accumulate_;
  const Range together = {first_batch_of(step), first_batch_of(step + 1)};
  double samples = 0;
  for (int64_t other = together.begin; other < together.end; ++other) samples += batches_.indices(other).size();
  result.controls = {.share = result.batch.samples / samples,
                     .begins_step = number == together.begin,
                     .ends_step = number + 1 == together.end};
  return result;
}

}  // namespace ortrain
