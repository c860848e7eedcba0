#include "data/cases/dataset.h"

#include <cmath>
#include <mutex>
#include <numeric>
#include <thread>

#include "data/cases/lru_cache.h"
#include "data/cases/masks.h"
#include "data/cases/pairing.h"
#include "data/sampling/prefetch.h"
#include "runtime/error.h"
#include "runtime/random.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

// Of a larger image only the first rows are surveyed; whatever is wrong further on is reported when it is read.
constexpr int64_t kMostSurveyedElements = int64_t{1} << 26;
constexpr float kSliver = 0.1F;

struct Sets {
  ImageSet images;
  ImageSet targets;
  std::vector<std::string> warnings;
};

std::string name_of(const Item& item) {
  if (item.file.empty()) return text("sample {}", item.page + 1);
  return item.pages > 1 ? text("{} (page {})", item.file.string(), item.page + 1) : item.file.string();
}

std::string list_names(const Files& files) {
  std::vector<std::string> names;
  for (const fs::path& file : files) names.push_back(file.filename().string());
  return listing(names, 20);
}

Files files_at(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) fail("there is no file or folder '{}'. Check the path.", path.string());
  return fs::is_directory(path) ? list_image_files(path) : Files{path};
}

Pairing pair_files(const fs::path& images, const fs::path& targets, bool masks) {
  const Files image_files = files_at(images);
  const Files target_files = files_at(targets);
  if (!fs::is_directory(images) && !fs::is_directory(targets)) return {.pairs = {{images, targets}}};
  if (!fs::equivalent(images, targets)) return pair_by_name(image_files, target_files);
  const auto [plain, marked] = tell_masks_apart(image_files);
  // Targets that are values may be the images themselves, as for an autoencoder.
  return pair_by_name(plain, marked.empty() && !masks ? plain : marked);
}

// A scalar target stands for every sample.
void match_counts(const ImageSet& images, ImageSet& targets, const Layout& layout) {
  if (layout.rank == 0) targets.resize(images.size(), Item(targets.front()));
  if (images.size() == targets.size()) return;
  const auto source = [](const ImageSet& set) {
    return set.front().file.empty() ? "the array" : text("'{}'", set.front().file.string());
  };
  fail("{} holds {} images, but {} holds {} targets. They are paired one by one, so give as many of each.",
       source(images), images.size(), source(targets), targets.size());
}

ImageSet open_targets(const fs::path& file, const DatasetOptions& options, size_t expected) {
  if (options.masks) {
    Layout labels = options.target;
    labels.channels = 1;
    if (ImageSet set = open_images(file, labels); set.size() == expected || options.target.channels == 1) return set;
  }
  return open_images(file, options.target);
}

Sets open_pairs(const fs::path& images, const fs::path& targets, const DatasetOptions& options) {
  const Pairing pairing = pair_files(images, targets, options.masks);
  std::string lone;
  if (!pairing.lone_images.empty())
    lone += text(" Images with no mask ({}): {}.", pairing.lone_images.size(), list_names(pairing.lone_images));
  if (!pairing.lone_masks.empty())
    lone += text(" Masks with no image ({}): {}.", pairing.lone_masks.size(), list_names(pairing.lone_masks));
  if (pairing.pairs.empty() || (!lone.empty() && !options.skip_unpaired)) {
    fail("there are unpaired files in '{}' and '{}'.{} Give an image and its mask the same name{}.", images.string(),
         targets.string(), lone, pairing.pairs.empty() ? "" : ", or leave these out with --skip-unpaired");
  }
  Sets sets;
  if (pairing.guessed) {
    sets.warnings.push_back(
        text("no image is named like a mask, so the pairs are a guess: '{}' goes with '{}', for example. If that is "
             "wrong, give an image and its mask the same name.",
             pairing.pairs.front().first.string(), pairing.pairs.front().second.string()));
  }
  if (!lone.empty()) sets.warnings.push_back("unpaired files are left out." + lone);
  for (const auto& [image_file, target_file] : pairing.pairs) {
    ImageSet image_items = open_images(image_file, options.input);
    ImageSet target_items = open_targets(target_file, options, image_items.size());
    match_counts(image_items, target_items, options.target);
    std::ranges::move(image_items, std::back_inserter(sets.images));
    std::ranges::move(target_items, std::back_inserter(sets.targets));
  }
  return sets;
}

class OpenImages {
 public:
  OpenImages(ImageSet set, int64_t cache_bytes) : set_(std::move(set)), cache_(cache_bytes) {}

  const ImageSet& set() const { return set_; }

  Image open(int64_t index) const {
    if (const std::lock_guard lock(mutex_); const Image* found = cache_.find(index)) return *found;
    Image image = set_[index].open();
    const std::lock_guard lock(mutex_);
    if (image.held_bytes > 0) cache_.insert(index, image, image.held_bytes + kKiB);
    return image;
  }

 private:
  ImageSet set_;
  mutable std::mutex mutex_;
  mutable LruCache<int64_t, Image> cache_;
};

struct Findings {
  Span deep_values;  // Of the images of 16 bits.
  Span target_values;
  MaskSurvey masks;
  bool tensors = false;
  int64_t image_bytes = 0;
  int64_t target_bytes = 0;
  int64_t largest_image_bytes = 0;
  int64_t largest_target_bytes = 0;

  void add(const Findings& other) {
    deep_values.add(other.deep_values);
    target_values.add(other.target_values);
    masks.add(other.masks);
    tensors |= other.tensors;
    image_bytes += other.image_bytes;
    target_bytes += other.target_bytes;
    largest_image_bytes = std::max(largest_image_bytes, other.image_bytes);
    largest_target_bytes = std::max(largest_target_bytes, other.target_bytes);
  }
};

Raster surveyed_part(const Raster& raster) {
  const int64_t elements = element_count(raster.shape());
  if (elements <= kMostSurveyedElements) return raster;
  return window(raster, {{0, ceil_div(raster.shape().front(), elements / kMostSurveyedElements)}});
}

}  // namespace

int64_t magnification(const Shape& image, const Shape& target) {
  if (image.size() != target.size() || image.empty()) return 0;
  const int64_t factor = target.back() / image.back();
  for (size_t axis = 0; axis < image.size(); ++axis) {
    if (target[axis] != factor * image[axis]) return 0;
  }
  return factor;
}

class Dataset::Pairs {
 public:
  Pairs(Sets sets, DatasetOptions given)
      : options(std::move(given)),
        images(std::move(sets.images), options.cache_bytes * 2 / 3),
        targets(std::move(sets.targets), options.cache_bytes / 3),
        warnings(std::move(sets.warnings)) {
    const Findings findings = survey();
    resident_bytes =
        std::min(findings.image_bytes, std::max(options.cache_bytes * 2 / 3, findings.largest_image_bytes)) +
        std::min(findings.target_bytes, std::max(options.cache_bytes / 3, findings.largest_target_bytes));
    if (options.masks && findings.masks.holds_probabilities()) {
      probability_scale_ = findings.masks.probability_scale();
      if (!options.classes.empty() || !options.ignore_label.empty())
        fail("the masks hold probabilities, and no labels for --classes or --ignore-label. Leave those out.");
    } else if (options.masks) {
      map_classes(findings.masks);
    }
    warn_of(findings);
  }

  Sample plain_sample(int64_t index) const {
    const Image image = images.open(index);
    Image target = targets.open(index);
    const Shape& resize = options.preparation.resize;
    Shape target_extent = target.stored.extent();
    if (const int64_t factor = magnification(image.stored.extent(), target_extent); factor > 0 && !resize.empty()) {
      target_extent = resize;
      for (int64_t& side : target_extent) side *= factor;
    }
    Sample result{.input = adapted(image, options.preparation)};
    if (class_map) {
      const Raster classes = resized(classes_of(target, *class_map), target_extent, Interpolation::nearest);
      result.target = one_hot(classes, options.target.channels);
      if (has_ignored_pixels) result.weight = counted_pixels(classes);
    } else {
      if (options.masks) target.full_scale = probability_scale_;
      result.target = resized(values_as_target(target), target_extent, Interpolation::linear);
    }
    return result;
  }

  DatasetOptions options;
  OpenImages images;
  OpenImages targets;
  std::vector<std::string> warnings;
  std::optional<ClassMap> class_map;
  std::vector<int64_t> class_pixels;
  bool has_ignored_pixels = false;
  int64_t resident_bytes = 0;

 private:
  Raster values_as_target(const Image& target) const {
    return adapted(target, {.channels = target.is_tensor ? 0 : options.target.channels,
                            .replace_nan = options.preparation.replace_nan});
  }

  Findings survey() const {
    const size_t threads = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
    Prefetcher<Findings> each([this](int64_t index) { return survey(index); }, 0, std::ssize(images.set()), threads);
    Findings all;
    while (!each.done()) all.add(each.next());
    return all;
  }

  Findings survey(int64_t index) const {
    const Image image = images.open(index);
    const Image target = targets.open(index);
    const int64_t factor = magnification(image.stored.extent(), target.stored.extent());
    if (!target.is_tensor && (factor == 0 || (options.masks && factor != 1))) {
      fail("'{}' has size {}, but its image '{}' has {} (height first). Save the two at the same size.", target.name,
           to_string(target.stored.extent()), image.name, to_string(image.stored.extent()));
    }
    prepare(image, options.preparation);  // Refuses channels and options that do not fit.
    Findings findings{.tensors = image.is_tensor, .image_bytes = image.held_bytes, .target_bytes = target.held_bytes};
    if (image.full_scale == UINT16_MAX || !image.integers) {
      const Span span = Span::of(surveyed_part(adapted(image, {.replace_nan = options.preparation.replace_nan})));
      if (image.integers) findings.deep_values = span;
    }
    if (options.masks) findings.masks = MaskSurvey(target, options.target.channels);
    if (!options.masks) findings.target_values = Span::of(surveyed_part(values_as_target(target)));
    return findings;
  }

  void map_classes(const MaskSurvey& survey) {
    class_map = survey.class_map(options, warnings);
    class_pixels = survey.count_pixels(*class_map);
    has_ignored_pixels = class_pixels.back() > 0;
    class_pixels.pop_back();
    std::vector<std::string> absent;
    for (int index = 0; index < class_pixels.size(); ++index) {
      if (class_pixels[index] == 0) absent.push_back(class_map->name_of(index));
    }
    if (absent.size() + 1 >= class_pixels.size()) {
      warnings.emplace_back(
          "the masks are constant: every pixel has the same class. Check that they were exported with their labels.");
    } else if (!absent.empty()) {
      warnings.push_back(text("no mask has any pixel of {}.", listing(absent)));
    }
  }

  void warn_of(const Findings& findings) {
    const Preparation& preparation = options.preparation;
    const auto [low, high] = findings.deep_values;
    if (low <= high && high - low < kSliver && preparation.std.empty()) {
      warnings.push_back(
          text("the 16-bit images use only a sliver of their range ({:.0f} to {:.0f} of 65535), so the model sees "
               "little contrast. Try --mean {:.3g} --std {:.3g}.",
               low * UINT16_MAX, high * UINT16_MAX, (low + high) / 2, std::max((high - low) / 4, 1e-5F)));
    }
    if (findings.target_values.low == findings.target_values.high && options.target.rank > 0) {
      warnings.push_back(text("the targets are constant: every value is {}.", findings.target_values.low));
    }
    if (findings.tensors && !(preparation.mean.empty() && preparation.std.empty())) {
      warnings.emplace_back("arrays are never rescaled, so the mean and the deviation are not applied to them.");
    }
  }

  float probability_scale_ = 1;
};

Dataset::Dataset(const fs::path& images, const fs::path& targets, const DatasetOptions& options)
    : pairs_(std::make_shared<Pairs>(open_pairs(images, targets, options), options)),
      members_(pairs_->images.set().size()) {
  std::iota(members_.begin(), members_.end(), 0);
}

Dataset::Dataset(ImageSet images, ImageSet targets, const DatasetOptions& options) : members_(images.size()) {
  check(!images.empty() && !targets.empty(), "a data set of nothing");
  match_counts(images, targets, options.target);
  pairs_ = std::make_shared<Pairs>(Sets{std::move(images), std::move(targets)}, options);
  std::iota(members_.begin(), members_.end(), 0);
}

std::string Dataset::name(int64_t index) const { return name_of(pairs_->images.set()[members_.at(index)]); }

Shape Dataset::extent(int64_t index) const {
  const Shape& resize = options().preparation.resize;
  return resize.empty() ? pairs_->images.set()[members_.at(index)].extent() : resize;
}

Sample Dataset::sample(int64_t index) const {
  Sample result = plain_sample(index);
  result.input = standardise(index, result.input);
  return result;
}

Sample Dataset::plain_sample(int64_t index) const { return pairs_->plain_sample(members_.at(index)); }

Raster Dataset::standardise(int64_t index, const Raster& input) const {
  return pairs_->images.set()[members_.at(index)].is_tensor ? input : standardised(input, options().preparation);
}

const DatasetOptions& Dataset::options() const { return pairs_->options; }
const std::optional<ClassMap>& Dataset::class_map() const { return pairs_->class_map; }
const std::vector<int64_t>& Dataset::class_pixels() const { return pairs_->class_pixels; }
bool Dataset::has_ignored_pixels() const { return pairs_->has_ignored_pixels; }
const std::vector<std::string>& Dataset::warnings() const { return pairs_->warnings; }
int64_t Dataset::resident_bytes() const { return pairs_->resident_bytes; }

std::pair<Dataset, Dataset> Dataset::split(double fraction, uint64_t seed) const {
  if (!(fraction > 0 && fraction < 1))
    fail("--val-split is a share between 0 and 1, such as 0.2, and not {}.", fraction);
  if (size() < 2) fail("one sample cannot be split into training and validation. Add more, or leave --val-split out.");
  constexpr uint64_t kSplitStream = 0x5b117;
  std::vector<int64_t> order = members_;
  std::ranges::sort(order, {}, [&](int64_t member) { return subkey(subkey(seed, kSplitStream), member); });
  const auto boundary = order.begin() + std::clamp<int64_t>(std::llround(fraction * size()), 1, size() - 1);
  std::pair parts(*this, *this);
  parts.first.members_.assign(boundary, order.end());
  parts.second.members_.assign(order.begin(), boundary);
  std::ranges::sort(parts.first.members_);
  std::ranges::sort(parts.second.members_);
  return parts;
}

}  // namespace ortrain::data
