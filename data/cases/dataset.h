// Images paired with their targets, checked as a whole before the first step.
#pragma once

#include "data/cases/class_map.h"
#include "data/cases/image_set.h"
#include "runtime/units.h"

namespace ortrain::data {

struct DatasetOptions {
  Layout input;
  Layout target;  // Its channels are those of the model's output. Rank 0 means a scalar for the whole batch.
  Preparation preparation;
  // Masks are mapped to classes. Other targets are values, scaled as images are but with no mean or deviation.
  bool masks = true;
  std::string classes;                // --classes
  std::string ignore_label;           // --ignore-label: a list
  std::optional<ClassMap> class_map;  // From the model's metadata, or from the training set for validation.
  bool skip_unpaired = false;
  int64_t cache_bytes = 96 * kMiB;  // For decoded images; the rest are decoded again when they are next needed.
};

// One pair, or with a first axis of samples a batch.
struct Sample {
  Raster input;
  // For masks, one channel of 0 and 1 or a one-hot channel a class, as the model's output has. All zeros if ignored.
  Raster target;
  // The target's shape with one channel: 1 where a pixel counts, 0 where it is ignored or padding. Absent if all count.
  Raster weight;

  Raster weight_or_ones() const {
    return weight ? weight : constant(target.shape().empty() ? Shape{} : with_channels(target.extent(), 1), 1);
  }
};

// How many times larger than its image a target is on each axis, as in super-resolution; 0 if it is no whole multiple.
int64_t magnification(const Shape& image, const Shape& target);

// Copies share their images, and may be used from several threads.
class Dataset {
 public:
  // Pairs files by name, in two folders or in one; two single files are paired page by page.
  Dataset(const std::filesystem::path& images, const std::filesystem::path& targets, const DatasetOptions& options);
  // Pairs by position.
  Dataset(ImageSet images, ImageSet targets, const DatasetOptions& options);

  int64_t size() const { return static_cast<int64_t>(members_.size()); }
  std::string name(int64_t index) const;
  // Of the sample's input, without opening it.
  Shape extent(int64_t index) const;
  // As the model is fed it. Decodes what is not in the cache.
  Sample sample(int64_t index) const;
  // The same before mean and deviation, for augmentation and for showing.
  Sample plain_sample(int64_t index) const;
  // Applies them to what was made of that sample's input.
  Raster standardise(int64_t index, const Raster& input) const;

  const DatasetOptions& options() const;
  // Absent if the targets are values or probabilities.
  const std::optional<ClassMap>& class_map() const;
  // Pixels of each class in the whole set, if there is a class map.
  const std::vector<int64_t>& class_pixels() const;
  bool has_ignored_pixels() const;
  const std::vector<std::string>& warnings() const;
  // The most that open images will take, for predicting the process's memory.
  int64_t resident_bytes() const;

  // The training part and the validation part, which gets about `fraction` of the samples and at least one.
  std::pair<Dataset, Dataset> split(double fraction, uint64_t seed) const;

 private:
  class Pairs;
  std::shared_ptr<const Pairs> pairs_;
  std::vector<int64_t> members_;
};

}  // namespace ortrain::data
