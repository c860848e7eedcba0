// Images paired with their targets, checked as a whole before the first step.
#pragma once

#include "data/cases/case.h"
#include "data/cases/class_map.h"
#include "data/cases/survey.h"
#include "runtime/units.h"

namespace ortrain::data {

// What a model ends in.
enum class Activation { none, softmax, sigmoid };

// One of a model's inputs after the first; see matching().
struct FurtherFiles {
  std::filesystem::path path;
  Layout layout;
};

struct DatasetOptions {
  Layout input;
  // Its channels are those of the model's output; with 0 the masks say how many. Rank 0 means a scalar for the batch.
  Layout target;
  Preparation preparation;
  // Masks are mapped to classes. Other targets are values, scaled as images are but with no mean or deviation.
  bool masks = true;
  std::string classes;                // --classes
  std::string ignore_label;           // --ignore-label: a list
  std::optional<ClassMap> class_map;  // From the model's metadata, or from the training set for validation.
  bool skip_unpaired = false;
  // For decoded images; the rest are decoded again when they are next needed. By default default_cache_bytes().
  std::optional<int64_t> cache_bytes;
  std::shared_ptr<Cache> cache;  // Another data set's, to share in place of that.
  Activation head = Activation::none;
  std::optional<Task> task;  // What the model has learnt, or the training set has.
  std::filesystem::path weight_maps;
  std::vector<FurtherFiles> further;
  bool accept_guessed_pairs = false;
  bool ignore_geometry = false;  // Masks lie on their images pixel by pixel, whatever their headers say.
};

// A quarter of the memory that the host and its control group allow.
int64_t default_cache_bytes();

// One case as views of its files, or with a first axis of samples a batch.
struct Sample {
  Raster input;
  // For masks, one channel of 0 and 1 or a one-hot channel a class, as the model's output has. All zeros if ignored.
  Raster target;
  // The target's shape with one channel: 1 where a pixel counts, 0 where it is ignored or padding. Absent if all count.
  Raster weight;
  Raster weight_map;  // The same shape: the user's weight of each pixel's loss, if there is one.
  std::vector<Raster> further;

  Raster weight_or_ones() const {
    return weight ? weight : constant(target.shape().empty() ? Shape{} : with_channels(target.extent(), 1), 1);
  }
};

// How many times larger than its image a target is on each axis, as in super-resolution; 0 if it is no whole multiple.
int64_t magnification(const Shape& image, const Shape& target);

// Whether a target or a further input has places, and so moves with an image of that extent.
bool is_image_like(const Raster& raster, const Shape& extent);

// A further input as the model is fed it. An image is resampled as the first input is, from `extent` to `prepared`.
Raster prepare_further(const Image& input, int64_t channels, const Shape& extent, const Shape& prepared,
                       std::optional<float> replace_nan);

// Copies share their images, and may be used from several threads. Taking a sample reads nothing.
class Dataset {
 public:
  // See open_cases().
  Dataset(const std::filesystem::path& images, const std::filesystem::path& targets, const DatasetOptions& options);
  // Pairs by position.
  Dataset(ImageSet images, ImageSet targets, const DatasetOptions& options);
  Dataset(std::vector<Case> cases, const DatasetOptions& options);

  int64_t size() const { return static_cast<int64_t>(members_.size()); }
  const Case& at(int64_t index) const;
  std::string name(int64_t index) const { return at(index).name(); }
  // Its files, with the pages of any that it has only in part: "stack.tif [24:30]".
  std::vector<std::string> contents() const;
  // Of the sample's input, and the size of its pixels if the file says.
  Shape extent(int64_t index) const;
  std::vector<double> spacing(int64_t index) const;

  // As the model is fed it.
  Sample sample(int64_t index) const;
  // The same with its target and weights on the file's own grid, before --resize or --spacing.
  Sample scoring_sample(int64_t index) const;
  // The same before mean and deviation, for showing; and their application to what was made of its input.
  Sample plain_sample(int64_t index) const;
  Raster standardise(int64_t index, const Raster& input) const;
  // For augmentation: a plain sample whose target, if there is a class map, is as classes_of() gives it.
  Sample compact_sample(int64_t index) const;
  // From what was made of that to what the model is fed.
  Sample finished(int64_t index, Sample compact) const;

  // With the cache and the number of target channels filled in.
  const DatasetOptions& options() const;
  Task task() const;
  // Of the whole set, also in a part of it.
  const Survey& survey() const;
  // Absent if the targets are values, or have a channel for each class.
  const std::optional<ClassMap>& class_map() const;
  // Pixels of each class in the whole set, if there is a class map.
  const std::vector<int64_t>& class_pixels() const;
  bool has_ignored_pixels() const;
  const std::vector<std::string>& warnings() const;
  // The most that decoded images will take while `samples` whole ones are in use, for predicting the process's memory.
  int64_t resident_bytes(int64_t samples = 0) const;

  // The training part and the validation part, which gets about `fraction` of the groups and at least one. Of a single
  // group it gets the last pages. Unless `by_group`, each sample stands alone.
  std::pair<Dataset, Dataset> split(double fraction, uint64_t seed, bool by_group = true) const;
  // The same, where the validation part is one of `count` that share nothing.
  std::pair<Dataset, Dataset> fold(int64_t count, int64_t index, uint64_t seed) const;
  // The same samples, whose plain inputs are changed by a function of their number in the whole set.
  using Change = std::function<Raster(int64_t number, const Raster& input)>;
  Dataset with_inputs(Change change) const;

 private:
  class Cases;
  using Groups = std::vector<std::vector<int64_t>>;

  Dataset(std::vector<Case> cases, DatasetOptions options, std::vector<std::string> warnings);
  static Dataset open(const std::filesystem::path& images, const std::filesystem::path& targets,
                      DatasetOptions options);
  Sample compact_sample(int64_t index, bool on_own_grid) const;
  Groups groups(uint64_t seed, bool by_group) const;
  std::pair<Dataset, Dataset> holding_out(const Groups& groups, Range held) const;

  std::shared_ptr<const Cases> cases_;
  std::vector<int64_t> members_;
  Change change_;
};

}  // namespace ortrain::data
