#include "data/sampling/batches.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"
#include "runtime/random.h"

namespace ortrain::data {
namespace {

// Apart from the streams that dropout takes from the same seed.
enum Stream : uint64_t { kOrder = 0xda7a0, kBatchOrder, kAugmentation };

// Small samples are worked out ahead, by whoever prefetches; large ones stay views, to be read by region.
Raster ready(const Raster& raster) {
  constexpr int64_t kMostElements = 1 << 18;
  return raster && element_count(raster.shape()) <= kMostElements ? Raster(raster.read()) : raster;
}

void grow(Shape& largest, const Shape& extent) {
  largest.resize(extent.size());
  for (size_t axis = 0; axis < extent.size(); ++axis) largest[axis] = std::max(largest[axis], extent[axis]);
}

}  // namespace

TrainingBatches::TrainingBatches(Dataset dataset, int64_t batch, Augmentation augmentation, uint64_t seed)
    : dataset_(std::move(dataset)), batch_(batch), augmentation_(std::move(augmentation)), seed_(seed) {
  if (batch < 1) fail("--batch must be at least 1.");
}

std::vector<std::vector<int64_t>> TrainingBatches::arrange(int64_t epoch) const {
  const uint64_t key = subkey(subkey(seed_, kOrder), epoch);
  std::vector<std::tuple<Shape, uint64_t, int64_t>> order;
  for (int64_t index = 0; index < dataset_.size(); ++index) {
    order.emplace_back(augmentation_.crop.empty() ? dataset_.extent(index) : Shape{}, subkey(key, index), index);
  }
  std::ranges::sort(order);
  std::vector<std::vector<int64_t>> batches(per_epoch());
  for (int64_t place = 0; place < dataset_.size(); ++place)
    batches[place / batch_].push_back(std::get<2>(order[place]));
  // Sizes take turns, and the smaller batch stays last.
  std::ranges::sort(batches.begin(), batches.begin() + dataset_.size() / batch_, {},
                    [&](const std::vector<int64_t>& batch) {
                      return subkey(subkey(subkey(seed_, kBatchOrder), epoch), batch.front());
                    });
  return batches;
}

std::vector<int64_t> TrainingBatches::indices(int64_t step) const {
  const std::lock_guard lock(mutex_);
  if (const int64_t epoch = step / per_epoch(); epoch != arranged_epoch_) {
    arranged_ = arrange(epoch);
    arranged_epoch_ = epoch;
  }
  return arranged_[step % per_epoch()];
}

std::vector<Sample> TrainingBatches::samples(int64_t step) const {
  const uint64_t key = subkey(subkey(seed_, kAugmentation), step);
  std::vector<Sample> result;
  for (int64_t index : indices(step)) {
    const Sample sample =
        augmented(dataset_.plain_sample(index), augmentation_, dataset_.class_map().has_value(), subkey(key, index));
    result.push_back({ready(dataset_.standardise(index, sample.input)), ready(sample.target), ready(sample.weight)});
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
  bool all_count = true;
  for (const Sample& sample : samples) {
    if (target_box.size() > sample.target.extent().size()) {
      fail("a target of shape {} has fewer axes than the model's output. Store it in the output's shape.",
           to_string(sample.target.shape()));
    }
    all_count &= !sample.weight && contains(whole(sample.target.shape()), target_box);
    targets.push_back(window(sample.target, target_box, Fill::constant));
    weights.push_back(window(sample.weight_or_ones(), target_box, Fill::constant));
  }
  batch.target = stacked(std::move(targets));
  if (!all_count) batch.weight = stacked(std::move(weights));
  return batch;
}

}  // namespace ortrain::data
