#include "data/sampling/batches.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "data/sampling/prefetch.h"
#include "runtime/error.h"
#include "runtime/host.h"
#include "runtime/random.h"

namespace ortrain::data {
namespace {

// Apart from the streams that dropout takes from the same seed.
enum Stream : uint64_t { kOrder = 0xda7a0, kBatchOrder, kAugmentation };

void grow(Shape& largest, const Shape& extent) {
  largest.resize(extent.size());
  for (size_t axis = 0; axis < extent.size(); ++axis) largest[axis] = std::max(largest[axis], extent[axis]);
}

}  // namespace

TrainingBatches::TrainingBatches(Dataset dataset, int64_t batch, Augmentation augmentation, uint64_t seed,
                                 Sampling sampling)
    : dataset_(std::move(dataset)),
      batch_(batch),
      augmentation_(std::move(augmentation)),
      seed_(seed),
      sampling_(sampling) {
  if (batch < 1) fail("--batch must be at least 1.");
  if (!(sampling.foreground >= 0 && sampling.foreground <= 1))
    fail("--foreground is a share of the crops, from 0 to 1.");
  const bool has_places = magnification(dataset_.at(0).image.extent(), dataset_.at(0).target.extent()) > 0 &&
                          augmentation_.crop.size() == dataset_.extent(0).size();
  if (sampling.foreground > 0 && (!has_places || dataset_.task() == Task::values))
    fail("--foreground centres crops on the classes of masks. Give --crop and masks, or leave it out.");
  sampling_.labelled_only &= has_places && dataset_.has_ignored_pixels();
  if (sampling_.foreground > 0 || sampling_.labelled_only) find_spots();
  for (int64_t index = 0; index < dataset_.size(); ++index) {
    if (!sampling_.labelled_only || spots_[index].has_labels()) members_.push_back(index);
  }
  if (members_.empty()) fail("no pixel of the training masks counts. Check --ignore-label, and the images' no-data.");
}

void TrainingBatches::find_spots() {
  constexpr int64_t kAllSpots = 1 << 21;
  const int64_t lists = dataset_.size() * std::max<int64_t>(2, dataset_.options().target.channels);
  const size_t most = 2 * std::clamp<int64_t>(kAllSpots / lists / 2, 8, 1 << 14);
  Prefetcher<Spots> each([&](int64_t index) { return Spots(dataset_, index, augmentation_.crop, most); }, 0,
                         dataset_.size(), inspect_host().cores);
  while (!each.done()) spots_.push_back(each.next());
}

TrainingBatches::Batches TrainingBatches::arrange(int64_t pass) const {
  const uint64_t key = subkey(subkey(seed_, kOrder), pass);
  std::vector<std::tuple<Shape, uint64_t, int64_t>> order;
  for (const int64_t index : members_)
    order.emplace_back(augmentation_.crop.empty() ? dataset_.extent(index) : Shape{}, subkey(key, index), index);
  std::ranges::sort(order);
  Batches batches(per_pass());
  for (size_t place = 0; place < order.size(); ++place) batches[place / batch_].push_back(std::get<2>(order[place]));
  // Sizes take turns, and the smaller batch stays last.
  std::ranges::sort(batches.begin(), batches.begin() + std::ssize(order) / batch_, {},
                    [&](const std::vector<int64_t>& batch) {
                      return subkey(subkey(subkey(seed_, kBatchOrder), pass), batch.front());
                    });
  return batches;
}

const TrainingBatches::Batches& TrainingBatches::arranged(int64_t pass) const {
  if (std::exchange(arranged_pass_, pass) != pass) arranged_ = arrange(pass);
  return arranged_;
}

std::vector<int64_t> TrainingBatches::indices(int64_t step) const {
  const std::lock_guard lock(mutex_);
  if (!fills_batches()) return arranged(step / per_pass())[step % per_pass()];
  std::vector<int64_t> result;
  for (int64_t drawn = step * batch_; drawn < (step + 1) * batch_; ++drawn) {
    const int64_t place = drawn % std::ssize(members_);
    result.push_back(arranged(drawn / std::ssize(members_))[place / batch_][place % batch_]);
  }
  return result;
}

Circumstances TrainingBatches::circumstances(int64_t index, int64_t drawn, Dice dice) const {
  Circumstances result{dataset_.survey().normalised, dataset_.spacing(index)};
  if (spots_.empty()) return result;
  // Every batch gets its share, as nearly as can be, so that its statistics are like the others'.
  const double share = sampling_.foreground;
  const bool seeks_foreground = std::floor((drawn + 1) * share) > std::floor(drawn * share);
  result.steer = [=, this](const Region& crop, const Shape& extent) {
    const Dice steering{subkey(dice.key, kSteering)};
    if (seeks_foreground) {
      if (std::optional<Region> centred = spots_[index].on_foreground(crop, extent, steering)) return *centred;
    }
    return sampling_.labelled_only ? spots_[index].on_labels(crop, extent, steering) : crop;
  };
  return result;
}

std::vector<Sample> TrainingBatches::samples(int64_t step) const {
  const uint64_t step_key = subkey(subkey(seed_, kAugmentation), step);
  std::vector<Sample> result;
  for (const int64_t index : indices(step)) {
    const uint64_t key = subkey(step_key, fills_batches() ? std::ssize(result) : index);
    result.push_back(dataset_.finished(
        index, augmented(dataset_.compact_sample(index), augmentation_, dataset_.class_map().has_value(), key,
                         circumstances(index, step * batch_ + std::ssize(result), {key}))));
  }
  return result;
}

Shape TrainingBatches::extent(int64_t step) const {
  if (!augmentation_.crop.empty()) return augmentation_.crop;
  Shape largest;
  for (int64_t index : indices(step)) grow(largest, dataset_.extent(index));
  return largest;
}

std::vector<std::vector<int64_t>> batches_of_one_size(const std::vector<Shape>& extents, int64_t batch) {
  std::vector<std::vector<int64_t>> batches;
  std::map<Shape, size_t> filling;
  for (int64_t index = 0; index < std::ssize(extents); ++index) {
    const auto [place, is_new] = filling.try_emplace(extents[index], batches.size());
    if (is_new) batches.emplace_back();
    batches[place->second].push_back(index);
    if (std::ssize(batches[place->second]) >= batch) filling.erase(place);
  }
  return batches;
}

std::vector<std::vector<int64_t>> batches_of_one_size(const Dataset& dataset, int64_t batch) {
  std::vector<Shape> extents;
  for (int64_t index = 0; index < dataset.size(); ++index) extents.push_back(dataset.extent(index));
  return batches_of_one_size(extents, batch);
}

Shape largest_extent(const std::vector<Sample>& samples) {
  Shape largest;
  for (const Sample& sample : samples) grow(largest, sample.input.extent());
  return largest;
}

Sample collate(const std::vector<Sample>& samples, const Shape& input_extent, const Region& target_box,
               bool scalar_target) {
  std::vector<Raster> inputs;
  for (const Sample& sample : samples) inputs.push_back(padded(sample.input, input_extent));
  Sample batch{.input = stacked(std::move(inputs)), .target = samples.front().target};
  if (!batch.target || scalar_target) return batch;

  std::vector<Raster> targets;
  std::vector<Raster> weights;
  std::vector<Raster> weight_maps;
  bool all_count = true;
  for (const Sample& sample : samples) {
    if (target_box.size() > sample.target.extent().size()) {
      fail("a target of shape {} has fewer axes than the model's output. Store it in the output's shape.",
           to_string(sample.target.shape()));
    }
    all_count &= !sample.weight && contains(whole(sample.target.shape()), target_box);
    targets.push_back(window(sample.target, target_box, Fill::constant));
    weights.push_back(window(sample.weight_or_ones(), target_box, Fill::constant));
    if (sample.weight_map) weight_maps.push_back(window(sample.weight_map, target_box, Fill::constant));
  }
  if (!weight_maps.empty()) batch.weight_map = stacked(std::move(weight_maps));
  batch.target = stacked(std::move(targets));
  if (!all_count) batch.weight = stacked(std::move(weights));
  return batch;
}

}  // namespace ortrain::data
