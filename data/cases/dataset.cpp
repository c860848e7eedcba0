#include "data/cases/dataset.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/cases/masks.h"
#include "data/formats/cache.h"
#include "data/sampling/prefetch.h"
#include "runtime/error.h"
#include "runtime/host.h"
#include "runtime/random.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

constexpr float kSliver = 0.1F;

DatasetOptions with_cache(DatasetOptions options) {
  if (!options.cache) options.cache = std::make_shared<Cache>(options.cache_bytes.value_or(default_cache_bytes()));
  return options;
}

void add_by_channel(std::vector<Moments>& all, const std::vector<Moments>& more) {
  all.resize(std::max(all.size(), more.size()));
  for (size_t c = 0; c < more.size(); ++c) all[c].add(more[c]);
}

// Absent rasters count as ones.
Raster product(const Raster& a, const Raster& b) {
  if (!a || !b) return a ? a : b;
  return mapped(joined_channels({a, b}), 1, [](const float* from, float* to, int64_t pixels) {
    for (int64_t i = 0; i < pixels; ++i) to[i] = from[2 * i] * from[2 * i + 1];
  });
}

Raster resized_to(const Raster& raster, const Shape& extent, Interpolation interpolation) {
  return raster ? resized(raster, extent, interpolation) : raster;
}

Raster weights_in(Image map) {
  map.full_scale = 1;
  map.palette.clear();
  return adapted(map, {.channels = map.is_tensor ? 0 : 1});
}

// What is kept of the look at one case.
struct Findings {
  Survey::Case image;
  Shape prepared_extent;
  PixelType pixels;
  Levels levels;
  std::vector<Moments> normalised;
  Moments targets;
  MaskSurvey masks;
  bool is_deep = false;  // Of 16 bits.
  bool has_gaps = false;
};

}  // namespace

int64_t default_cache_bytes() { return inspect_host().memory_bytes / 4; }

int64_t magnification(const Shape& image, const Shape& target) {
  if (image.size() != target.size() || image.empty()) return 0;
  const int64_t factor = target.back() / image.back();
  for (size_t axis = 0; axis < image.size(); ++axis) {
    if (target[axis] != factor * image[axis]) return 0;
  }
  return factor;
}

bool is_image_like(const Raster& raster, const Shape& extent) {
  return raster && raster.extent().size() == extent.size() && element_count(raster.extent()) > 1;
}

Raster prepare_further(const Image& input, int64_t channels, const Shape& extent, const Shape& prepared,
                       std::optional<float> replace_nan) {
  Shape size = input.stored.extent();
  const bool is_image = is_image_like(input.stored, extent);
  for (size_t axis = 0; is_image && axis < size.size(); ++axis)
    size[axis] = std::max<int64_t>(1, std::llround(static_cast<double>(size[axis]) * prepared[axis] / extent[axis]));
  return adapted(input, {.channels = is_image ? channels : 0, .resize = size, .replace_nan = replace_nan});
}

class Dataset::Cases {
 public:
  Cases(std::vector<Case> given, DatasetOptions settings, std::vector<std::string> told)
      : all(std::move(given)), options(with_cache(std::move(settings))), warnings(std::move(told)) {
    add_other_files();
    MaskSurvey masks;
    Moments deep_values;
    bool has_gaps = false;
    Prefetcher<Findings> each([this](int64_t index) { return look_at(all[index]); }, 0, std::ssize(all), threads);
    for (const Case& one : all) {
      Findings findings = each.next();
      masks.add(findings.masks);
      has_gaps |= findings.has_gaps;
      if (findings.is_deep) deep_values.add(all_of(findings.image.values));
      keep(std::move(findings), steps_of(one));
    }
    has_ignored_pixels = has_gaps;
    if (options.masks) read_masks(masks);
    if (has_gaps && class_map) count_without_gaps();
    if (class_map) share_classes();
    warn(deep_values);
  }

  Sample compact_sample(int64_t index, bool on_own_grid) const {
    const Case& one = all[index];
    const Image image = one.image.open();
    const Shape& prepared = extents[index];
    Sample result{.input = adapted(image, steps_for(image, options.preparation), levels_[index])};
    for (size_t i = 0; i < one.further.size(); ++i) {
      const int64_t channels = i < options.further.size() ? options.further[i].layout.channels : 0;
      result.further.push_back(prepare_further(one.further[i].open(), channels, one.image.extent(), prepared,
                                               options.preparation.replace_nan));
    }

    Shape extent = one.target.extent();
    const int64_t factor = magnification(one.image.extent(), extent);
    if (factor > 0 && !on_own_grid)
      std::ranges::transform(prepared, extent.begin(), [&](int64_t side) { return side * factor; });
    const Raster valid = factor > 0 ? resized_to(valid_pixels(image), extent, Interpolation::nearest) : Raster();
    Image target = options.masks ? as_mask(one.target.open()) : one.target.open();
    if (class_map) {
      result.target = product(resized(classes_of(target, *class_map), extent, Interpolation::nearest), valid);
      if (has_ignored_pixels) result.weight = counted_pixels(result.target);
    } else {
      if (options.masks) target.full_scale = probability_scale_;
      result.target = resized(adapted(target, as_target(target)), extent, Interpolation::linear);
      result.weight = product(resized_to(valid_pixels(target), extent, Interpolation::nearest), valid);
      if (has_ignored_pixels) result.weight = result.weight_or_ones();
    }
    if (one.weight_map) result.weight_map = resized(weights_in(one.weight_map->open()), extent, Interpolation::linear);
    return result;
  }

  Preparation steps_of(const Case& one) const {
    return steps_for({.is_tensor = one.image.is_tensor}, options.preparation);
  }

  Sample expanded(Sample sample) const {
    if (!class_map) return sample;
    if (sample.weight) sample.weight = counted_pixels(sample.target);
    sample.target = one_hot(sample.target, options.target.channels);
    return sample;
  }

  std::vector<Case> all;
  DatasetOptions options;
  std::vector<std::string> warnings;
  int threads = inspect_host().cores;
  std::vector<Shape> extents;  // As they are prepared.
  Survey survey;
  Task task = Task::values;
  std::optional<ClassMap> class_map;
  std::vector<int64_t> class_pixels;
  bool has_ignored_pixels = false;

 private:
  void add_other_files() {
    if (options.weight_maps.empty() && options.further.empty()) return;
    ImageSet images;
    for (const Case& one : all) images.push_back(one.image);
    if (!options.weight_maps.empty()) {
      Layout layout{options.target.rank, options.target.permutation, 1, options.input.axes};
      layout.ignores_metadata = options.input.ignores_metadata;
      ImageSet maps = matching(images, options.weight_maps, layout, options.cache);
      for (size_t i = 0; i < all.size(); ++i) all[i].weight_map = std::move(maps[i]);
    }
    for (const auto& [path, layout] : options.further) {
      ImageSet inputs = matching(images, path, layout, options.cache);
      for (size_t i = 0; i < all.size(); ++i) all[i].further.push_back(std::move(inputs[i]));
    }
  }

  Preparation as_target(const Image& target) const {
    return {.channels = target.is_tensor ? 0 : options.target.channels, .replace_nan = options.preparation.replace_nan};
  }

  static void require_sound(const Image& map, const Image& target) {
    const Raster weights = weights_in(map);
    if (weights.shape() != with_channels(target.stored.extent(), 1)) {
      fail("the weight map '{}' has shape {}, but its mask '{}' has size {}. Save one channel of that size.", map.name,
           to_string(weights.shape()), target.name, to_string(target.stored.extent()));
    }
    if (all_of(survey_values(weights)).low < 0)
      fail("the weight map '{}' holds negative values. Give weights of 0 or more.", map.name);
  }

  Findings look_at(const Case& one) const {
    const Image image = one.image.open();
    const Preparation preparation = steps_for(image, options.preparation);
    const Image target = options.masks ? as_mask(one.target.open()) : one.target.open();
    const Shape extent = image.stored.extent();
    const int64_t factor = magnification(extent, target.stored.extent());
    if (!target.is_tensor && (factor == 0 || (options.masks && factor != 1))) {
      fail("'{}' has size {}, but its image '{}' has {} (height first). Save the two at the same size.", target.name,
           to_string(target.stored.extent()), image.name, to_string(extent));
    }
    // Preparing refuses channels and options that do not fit.
    Findings findings{
        .prepared_extent = prepare(image, preparation).extent(),
        .is_deep = image.full_scale == UINT16_MAX,
        .has_gaps = image.no_data || (target.no_data && (!options.masks || target.stored.channels() > 1))};
    findings.image.extent = extent;
    findings.pixels = {image.stored.coding().type, image.palette.empty() ? image.full_scale : UINT8_MAX,
                       values_of(image).channels()};
    if (image.is_tensor) findings.pixels.type = Coding::Type::f32;
    if (image.placement) findings.image.spacing = image.placement->spacing(extent.size());
    findings.normalised = findings.image.values = survey_values(measured(image, preparation));
    findings.levels = find_levels(image, preparation);
    if (preparation.normalisation.kind == Normalisation::Kind::window) {
      Preparation unsized = preparation;
      unsized.resize.clear();
      unsized.spacing.clear();
      findings.normalised = survey_values(adapted(image, unsized, findings.levels));
    } else {
      for (size_t c = 0; c < findings.levels.scales.size(); ++c)
        findings.normalised[c] = findings.normalised[c].rescaled(findings.levels.offsets[c], findings.levels.scales[c]);
    }
    if (options.masks) findings.masks = MaskSurvey(target, options);
    if (!options.masks) findings.targets = all_of(survey_values(measured(target, as_target(target))));
    if (one.weight_map) require_sound(one.weight_map->open(), target);
    for (const Item& input : one.further)
      survey_values(measured(input.open(), {.replace_nan = preparation.replace_nan}));
    return findings;
  }

  void keep(Findings findings, const Preparation& preparation) {
    add_by_channel(survey.values, findings.image.values);
    add_by_channel(survey.normalised, findings.normalised);
    for (size_t c = 0; c < findings.normalised.size(); ++c) {
      const auto given = [c](const std::vector<float>& list, float otherwise) {
        return list.empty() ? otherwise : list[c % list.size()];
      };
      findings.normalised[c] = findings.normalised[c].rescaled(given(preparation.mean, 0), given(preparation.std, 1));
    }
    add_by_channel(survey.inputs, findings.normalised);
    if (survey.cases.empty()) survey.pixels = findings.pixels;
    survey.pixels.channels = std::max(survey.pixels.channels, findings.pixels.channels);
    survey.targets.add(findings.targets);
    survey.cases.push_back(std::move(findings.image));
    extents.push_back(std::move(findings.prepared_extent));
    levels_.push_back(std::move(findings.levels));
  }

  void read_masks(const MaskSurvey& masks) {
    if (options.target.channels == 0) options.target.channels = masks.likely_channels(options);
    task = masks.task(options);
    if (masks.holds_planes(options)) {
      probability_scale_ = masks.probability_scale();
      survey.class_shares = masks.plane_shares();
      if (!options.classes.empty() || !options.ignore_label.empty())
        fail("the masks hold probabilities, and no labels for --classes or --ignore-label. Leave those out.");
      return;
    }
    class_map = masks.class_map(options, warnings);
    class_pixels = masks.count_pixels(*class_map);
  }

  // The masks alone do not know where their images have no value.
  void count_without_gaps() {
    std::ranges::fill(class_pixels, 0);
    for (int64_t index = 0; index < std::ssize(all); ++index) {
      for_each_class_run(compact_sample(index, true).target, [&](int number, int64_t, int64_t pixels) {
        (number < 0 ? class_pixels.back() : class_pixels[number]) += pixels;
      });
    }
  }

  void share_classes() {
    const auto ignored = static_cast<double>(class_pixels.back());
    class_pixels.pop_back();
    const auto counted = static_cast<double>(std::reduce(class_pixels.begin(), class_pixels.end()));
    has_ignored_pixels |= ignored > 0;
    survey.counted_share = counted / (counted + ignored);
    std::vector<std::string> absent;
    for (int index = 0; index < class_pixels.size(); ++index) {
      survey.class_shares.push_back(static_cast<double>(class_pixels[index]) / std::max(counted, 1.0));
      if (class_pixels[index] == 0) absent.push_back(class_map->name_of(index));
    }
    if (absent.size() + 1 >= class_pixels.size()) {
      warnings.emplace_back(
          "the masks are constant: every pixel has the same class. Check that they were exported with their labels.");
    } else if (!absent.empty()) {
      warnings.push_back(text("no mask has any pixel of {}.", listing(absent)));
    }
  }

  void warn(const Moments& deep) {
    const Preparation& preparation = options.preparation;
    // Values are learnt on the scale of the images: a model that adds to its input must be fed on that scale too.
    const bool is_scaled = !preparation.std.empty() || preparation.normalisation != Normalisation{};
    if (options.masks && !is_scaled && deep.count > 0 && deep.high - deep.low < kSliver) {
      warnings.push_back(
          text("the 16-bit images use only a sliver of their range ({:.0f} to {:.0f} of 65535), so the model sees "
               "little contrast. Try --normalize zscore, or --mean {:.3g} --std {:.3g}.",
               deep.low * UINT16_MAX, deep.high * UINT16_MAX, deep.mean(), std::max(deep.deviation(), 1e-5)));
    }
    if (survey.targets.low == survey.targets.high && options.target.rank > 0)
      warnings.push_back(text("the targets are constant: every value is {}.", survey.targets.low));
  }

  std::vector<Levels> levels_;
  float probability_scale_ = 1;
};

Dataset::Dataset(std::vector<Case> cases, DatasetOptions options, std::vector<std::string> warnings)
    : cases_(std::make_shared<Cases>(std::move(cases), std::move(options), std::move(warnings))),
      members_(cases_->all.size()) {
  std::iota(members_.begin(), members_.end(), 0);
}

Dataset Dataset::open(const fs::path& images, const fs::path& targets, DatasetOptions options) {
  std::vector<std::string> warnings;
  std::vector<Case> cases = open_cases(images, targets, options, warnings);
  return {std::move(cases), std::move(options), std::move(warnings)};
}

Dataset::Dataset(const fs::path& images, const fs::path& targets, const DatasetOptions& options)
    : Dataset(open(images, targets, with_cache(options))) {}

Dataset::Dataset(ImageSet images, ImageSet targets, const DatasetOptions& options)
    : Dataset(cases_of(std::move(images), std::move(targets)), options) {}

Dataset::Dataset(std::vector<Case> cases, const DatasetOptions& options) : Dataset(std::move(cases), options, {}) {}

const Case& Dataset::at(int64_t index) const { return cases_->all[members_.at(index)]; }
Shape Dataset::extent(int64_t index) const { return cases_->extents[members_.at(index)]; }

std::vector<double> Dataset::spacing(int64_t index) const {
  auto [original, spacing, values] = survey().cases[members_.at(index)];
  for (size_t axis = 0; axis < spacing.size(); ++axis)
    spacing[axis] *= static_cast<double>(original[axis]) / extent(index)[axis];
  return spacing;
}

Sample Dataset::compact_sample(int64_t index, bool on_own_grid) const {
  Sample result = cases_->compact_sample(members_.at(index), on_own_grid);
  if (change_) result.input = change_(members_[index], result.input);
  return result;
}

Sample Dataset::compact_sample(int64_t index) const { return compact_sample(index, false); }
Sample Dataset::plain_sample(int64_t index) const { return cases_->expanded(compact_sample(index)); }
Sample Dataset::sample(int64_t index) const { return finished(index, compact_sample(index)); }
Sample Dataset::scoring_sample(int64_t index) const { return finished(index, compact_sample(index, true)); }

Sample Dataset::finished(int64_t index, Sample compact) const {
  compact.input = standardise(index, compact.input);
  return cases_->expanded(std::move(compact));
}

Raster Dataset::standardise(int64_t index, const Raster& input) const {
  return standardised(input, cases_->steps_of(at(index)));
}

const DatasetOptions& Dataset::options() const { return cases_->options; }
Task Dataset::task() const { return cases_->task; }
const Survey& Dataset::survey() const { return cases_->survey; }
const std::optional<ClassMap>& Dataset::class_map() const { return cases_->class_map; }
const std::vector<int64_t>& Dataset::class_pixels() const { return cases_->class_pixels; }
bool Dataset::has_ignored_pixels() const { return cases_->has_ignored_pixels; }
const std::vector<std::string>& Dataset::warnings() const { return cases_->warnings; }

// What is in use was put into the cache last, and so takes no more unless it outgrows that.
int64_t Dataset::resident_bytes(int64_t samples) const {
  int64_t total = 0;
  int64_t largest = 0;
  for (const Case& one : cases_->all) {
    ImageSet items = one.further;
    items.insert(items.end(), {one.image, one.target, one.weight_map.value_or(Item{})});
    int64_t held = 0;
    for (const Item& item : items) {
      total = std::min(total + item.decoded_bytes, int64_t{1} << 60);
      held += item.block_bytes;
    }
    largest = std::max(largest, held);
  }
  return std::min(total, std::max(options().cache->limit(), largest * std::max<int64_t>(samples, cases_->threads)));
}

// In a random order; but the pages of a single file in their own, backwards, since neighbours are much alike.
Dataset::Groups Dataset::groups(uint64_t seed, bool by_group) const {
  constexpr uint64_t kSplitStream = 0x5b117;
  Groups result;
  std::map<std::string, size_t> numbers;
  for (const int64_t member : members_) {
    const std::string group = by_group ? cases_->all[member].group() : "";
    const size_t number = group.empty() ? result.size() : numbers.try_emplace(group, result.size()).first->second;
    result.resize(std::max(result.size(), number + 1));
    result[number].push_back(member);
  }
  std::ranges::sort(result, {}, [&](const auto& group) { return subkey(subkey(seed, kSplitStream), group.front()); });
  if (result.size() > 1) return result;
  result.clear();
  for (auto member = members_.rbegin(); member != members_.rend(); ++member) result.push_back({*member});
  return result;
}

std::pair<Dataset, Dataset> Dataset::holding_out(const Groups& groups, Range held) const {
  std::pair parts(*this, *this);
  parts.first.members_.clear();
  parts.second.members_.clear();
  for (int64_t number = 0; number < std::ssize(groups); ++number) {
    Dataset& part = number >= held.begin && number < held.end ? parts.second : parts.first;
    part.members_.insert(part.members_.end(), groups[number].begin(), groups[number].end());
  }
  std::ranges::sort(parts.first.members_);
  std::ranges::sort(parts.second.members_);
  return parts;
}

std::pair<Dataset, Dataset> Dataset::split(double fraction, uint64_t seed, bool by_group) const {
  if (!(fraction > 0 && fraction < 1))
    fail("--val-split is a share between 0 and 1, such as 0.2, and not {}.", fraction);
  if (size() < 2) fail("one sample cannot be split into training and validation. Add more, or leave --val-split out.");
  const Groups all = groups(seed, by_group);
  return holding_out(all, {0, std::clamp<int64_t>(std::llround(fraction * std::ssize(all)), 1, std::ssize(all) - 1)});
}

std::pair<Dataset, Dataset> Dataset::fold(int64_t count, int64_t index, uint64_t seed) const {
  if (count < 2 || index < 0 || index >= count)
    fail("--folds is at least 2, and --fold runs from 0 to one less than that.");
  const Groups all = groups(seed, true);
  if (std::ssize(all) < count) fail("{} files or samples cannot make {} folds. Give fewer --folds.", all.size(), count);
  return holding_out(all, {index * std::ssize(all) / count, (index + 1) * std::ssize(all) / count});
}

std::vector<std::string> Dataset::contents() const {
  std::vector<std::string> names;
  for (int64_t index = 0, count = 0; index < size(); index += count) {
    const Item& first = at(index).image;
    const auto goes_on = [&](const Item& item) { return item.file == first.file && item.page == first.page + count; };
    for (count = 1; index + count < size() && goes_on(at(index + count).image);) ++count;
    names.push_back(first.file.empty() ? "the array" : first.file.string());
    if (count < first.pages) names.back() += text(" [{}:{}]", first.page, first.page + count);
  }
  return names;
}

Dataset Dataset::with_inputs(Change change) const {
  Dataset result = *this;
  result.change_ = std::move(change);
  return result;
}

}  // namespace ortrain::data
