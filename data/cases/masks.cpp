#include "data/cases/masks.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

using Counts = MaskSurvey::Counts;

constexpr int64_t kPiece = 1 << 16;
constexpr size_t kMostLabels = 70000;  // All that 16 bits hold. A photograph given as a mask stops counting here.
constexpr int64_t kJpegNoise = 40;     // Labels closer than this are one in a lossy mask.

bool is_colour(Label label) { return label >= kFirstColour; }

void tally(Counts& counts, Label label, int64_t pixels, const std::string& file) {
  if (const auto found = counts.find(label); found != counts.end()) {
    found->second.pixels += pixels;
  } else if (counts.size() < kMostLabels) {
    counts[label] = {pixels, file};
  }
}

std::vector<Label> labels_of(const Counts& counts) {
  std::vector<Label> labels;
  for (const auto& [label, count] : counts) labels.push_back(label);
  return labels;
}

std::string list_labels(const Counts& counts) {
  std::vector<std::string> names;
  for (const auto& [label, count] : counts) names.push_back(format_label(label));
  return listing(names, 12);
}

// Grey levels by value and colours by their red, green and blue, with grey among them.
void rank(std::vector<Label>& labels) {
  if (std::ranges::any_of(labels, is_colour)) {
    std::ranges::sort(labels, {}, colour_of);
  } else {
    std::ranges::sort(labels);
  }
}

// The most frequent labels that are not mere noise about a more frequent one.
std::vector<Label> peaks(const Counts& counts, size_t most) {
  std::vector<Label> labels = labels_of(counts);
  std::ranges::stable_sort(labels, std::greater(), [&](Label label) { return counts.at(label).pixels; });
  std::vector<Label> found;
  for (Label label : labels) {
    const bool apart = std::ranges::all_of(found, [&](Label peak) { return distance(label, peak) > kJpegNoise; });
    if (apart && found.size() < most) found.push_back(label);
  }
  return found;
}

// Black and white with many greys at the edges, as resizing or a soft brush leaves.
bool looks_smoothed(const Counts& counts, float full_scale) {
  std::vector<Label> two = peaks(counts, 2);
  rank(two);
  return counts.size() > 8 && two == std::vector<Label>{0, static_cast<Label>(full_scale)};
}

const Counts::value_type* first_unknown(const Counts& counts, const ClassMap& map) {
  const auto found =
      std::ranges::find_if(counts, [&](const auto& entry) { return map.class_of(entry.first) == ClassMap::kUnknown; });
  return found == counts.end() ? nullptr : &*found;
}

// Going to the closest class is for noise and edges, and not for a frequent value that is far from every class.
const Counts::value_type* first_stray_peak(const Counts& counts, const ClassMap& map) {
  ClassMap exact = map;
  exact.nearest = false;
  for (const Label peak : peaks(counts, map.classes.size())) {
    const int index = map.class_of(peak);
    if (index >= 0 && exact.class_of(peak) != index && distance(peak, map.label_for(index)) > kJpegNoise)
      return &*counts.find(peak);
  }
  return nullptr;
}

// Arrays hold class numbers, whatever values the pictures had that a model learnt from.
void add_class_numbers(ClassMap& map, const Counts& counts) {
  const auto is_class_number = [&](Label label) {
    const int index = map.class_of(label);
    if (index == ClassMap::kUnknown) return label >= 0 && label < std::ssize(map.classes);
    return index == label || index == ClassMap::kIgnored;
  };
  if (!std::ranges::all_of(labels_of(counts), is_class_number)) return;
  for (const Label label : labels_of(counts)) {
    if (map.class_of(label) == ClassMap::kUnknown) map.classes[label].labels.push_back({label, label + 1});
  }
}

std::set<Label> colours_in(const std::map<Label, Label>& palette) {
  std::set<Label> colours;
  for (const auto& [index, colour] : palette) colours.insert(colour);
  return colours;
}

// Class numbers and one value far from them, such as 255 or -1, which marks the pixels that have no label.
std::optional<Label> void_among(const std::vector<Label>& labels) {
  constexpr Label kLeastVoid = 250;
  if (labels.size() < 2 || std::ranges::any_of(labels, is_colour)) return std::nullopt;
  const Label most_numbers = std::max<Label>(20, 2 * std::ssize(labels));
  const Label highest = labels.back();
  const Label next = labels[labels.size() - 2];
  if (labels.front() < 0 && labels[1] >= 0 && highest < most_numbers) return labels.front();
  if (highest >= kLeastVoid && next > 0 && next < std::min(most_numbers, highest - 1)) return highest;
  return std::nullopt;
}

// An output whose own value is ignored gets one that no mask has, since results are written with it.
void keep_apart_from_ignored(ClassMap& map) {
  for (ClassMap::Class& entry : map.classes) {
    if (map.class_of(entry.labels.front().begin) != ClassMap::kIgnored) continue;
    ClassMap exact = map;
    exact.nearest = false;
    Label free = std::ssize(map.classes);
    while (exact.class_of(free) != ClassMap::kUnknown) ++free;
    if (entry.labels.front().size() == 1) entry.labels.erase(entry.labels.begin());
    entry.labels.insert(entry.labels.begin(), {free, free + 1});
  }
}

// Beside a class of all the other values, none is free.
void require_apart_from_ignored(const ClassMap& map) {
  for (int index = 0; index < map.classes.size(); ++index) {
    if (const Label label = map.label_for(index); map.class_of(label) == ClassMap::kIgnored)
      fail("{} is both a class in --classes and given to --ignore-label. Leave it out of one.", format_label(label));
  }
}

[[noreturn]] void fail_too_many(const Counts& counts, int64_t channels) {
  const auto& [label, count] =
      *std::ranges::min_element(counts, {}, [](const auto& entry) { return entry.second.pixels; });
  fail(
      "the masks hold {} different values ({}), but the model has {} classes. The rarest is {}: {} pixels, first in "
      "'{}'. "
      "Mend the masks, leave a value out with --ignore-label, or say what each class is with --classes{}. For targets "
      "that "
      "are pictures and no masks, use --loss mse or l1.",
      counts.size(), list_labels(counts), std::max<int64_t>(2, channels), format_label(label), count.pixels,
      count.first_file, channels == 1 ? " ('0,*' makes all but 0 the foreground)" : "");
}

// Shows `visit` every pixel, equal ones together where that is cheap.
void for_each_value(const Raster& mask, const std::function<void(const float* pixel, int64_t pixels)>& visit) {
  if (mask.coding() != Coding{Coding::Type::u8} || mask.channels() != 1) {
    return for_each_piece(whole(mask.shape()), kPiece, [&](const Region& piece) {
      const Tensor values = mask.read(piece);
      for_each_equal_run(values.floats().data(), values.size() / mask.channels(), mask.channels(), visit);
    });
  }
  // Neighbours count in tables of their own, so that equal ones need not wait for each other.
  std::array<std::array<int64_t, 256>, 4> counts{};
  std::vector<uint8_t> bytes;
  for_each_piece(whole(mask.shape()), kPiece, [&](const Region& piece) {
    bytes.resize(element_count(piece));
    mask.read_stored(piece, bytes.data());
    for (size_t i = 0; i < bytes.size(); ++i) ++counts[i % 4][bytes[i]];
  });
  for (int byte = 0; byte < 256; ++byte) {
    const auto value = static_cast<float>(byte);
    const int64_t pixels = counts[0][byte] + counts[1][byte] + counts[2][byte] + counts[3][byte];
    if (pixels > 0) visit(&value, pixels);
  }
}

}  // namespace

MaskSurvey::MaskSurvey(const Image& mask, const DatasetOptions& options)
    : tensors_(mask.is_tensor), lossy_(mask.lossy), full_scale_(mask.one_bit ? 255 : mask.full_scale) {
  const int64_t stored = mask.stored.channels();
  const int64_t channels = options.target.channels == 0 ? stored : options.target.channels;
  const bool colour = stored == 3 && !mask.is_tensor && ((mask.integers && !mask.is_measurement) || channels != 3);
  if (stored != 1 && stored != channels && !colour) {
    fail("the mask '{}' has {} channels. It needs one with labels, colours, or one for each of the model's {}.",
         mask.name, stored, channels);
  }
  bool labels = stored == 1 || colour;
  if (stored == channels) planes_.resize(stored);
  const Labeller by_index(mask, false);
  const Labeller by_colour(mask, true);
  const auto look_at = [&](const float* pixel, int64_t pixels) {
    for (float value : std::span(pixel, stored)) {
      if (!std::isfinite(value))
        fail(
            "the mask '{}' holds values that are not finite (NaN or infinity). Give those pixels a label, and that "
            "to --ignore-label.",
            mask.name);
      if (value != std::floor(value)) labels = false;
    }
    if (mask.no_data && std::count(pixel, pixel + stored, *mask.no_data) == stored) {
      no_data_.emplace(by_index(pixel), by_colour(pixel));
    } else {
      add_to_planes(pixel, pixels);
    }
    if (!labels) return;
    if (is_black_and_white(mask) && *pixel == 1) {
      white_pixels_ += pixels;
      return;
    }
    tally(by_index_, by_index(pixel), pixels, mask.name);
    tally(by_colour_, by_colour(pixel), pixels, mask.name);
    if (!mask.palette.empty()) palette_[std::llround(*pixel)] = by_colour(pixel);
  };
  for_each_value(mask.stored, look_at);
  if (labels) return;
  if (stored != channels) {
    fail("the mask '{}' holds fractions, but the model has {} classes. Give whole labels, or a channel for each class.",
         mask.name, channels);
  }
  probabilities_in_ = mask.name;
}

void MaskSurvey::add_to_planes(const float* pixel, int64_t pixels) {
  const auto count = static_cast<double>(pixels);
  float sum = 0;
  for (size_t c = 0; c < planes_.size(); ++c) {
    planes_[c].add({pixel[c], pixel[c], count, pixel[c] * count});
    has_mixed_levels_ |= pixel[c] != 0 && pixel[c] != UINT8_MAX;
    sum += pixel[c];
  }
  sums_.add({sum, sum, count, sum * count});
}

void MaskSurvey::add(const MaskSurvey& other) {
  for (const auto& [label, count] : other.by_index_) tally(by_index_, label, count.pixels, count.first_file);
  for (const auto& [label, count] : other.by_colour_) tally(by_colour_, label, count.pixels, count.first_file);
  for (const auto& [index, colour] : other.palette_)
    palettes_differ_ |= palette_.emplace(index, colour).first->second != colour;
  white_pixels_ += other.white_pixels_;
  tensors_ |= other.tensors_;
  lossy_ |= other.lossy_;
  if (probabilities_in_.empty()) probabilities_in_ = other.probabilities_in_;
  no_data_.insert(other.no_data_.begin(), other.no_data_.end());
  planes_.resize(std::max(planes_.size(), other.planes_.size()));
  for (size_t c = 0; c < other.planes_.size(); ++c) planes_[c].add(other.planes_[c]);
  sums_.add(other.sums_);
  has_mixed_levels_ |= other.has_mixed_levels_;
  full_scale_ = std::max(full_scale_, other.full_scale_);
}

int64_t MaskSurvey::likely_channels(const DatasetOptions& options) const {
  if (!probabilities_in_.empty()) return std::ssize(planes_);
  ClassMap map = given_map(options);
  ignore_no_data(map);
  auto classes = std::ssize(map.classes);
  if (classes == 0) {
    Counts found = counts(map.palette_colours);
    std::erase_if(found, [&](const auto& entry) { return map.class_of(entry.first) == ClassMap::kIgnored; });
    const bool is_noisy = lossy_ || looks_smoothed(found, full_scale_);
    const std::vector<Label> labels = is_noisy ? peaks(found, lossy_ ? SIZE_MAX : 2) : labels_of(found);
    classes = std::ssize(labels);
    // Class numbers keep their meaning though some do not occur.
    if (classes > 2 && !is_noisy && labels.front() >= 0 && labels.back() < 2 * classes) classes = labels.back() + 1;
  }
  return classes <= 2 ? 1 : classes;
}

bool MaskSurvey::holds_planes(const DatasetOptions& options) const {
  if (!probabilities_in_.empty()) return true;
  // Red, green and blue, each fully on or off, in more ways than three classes have.
  const bool are_colours =
      planes_.size() == 3 && !has_mixed_levels_ && options.classes.empty() && options.ignore_label.empty();
  return are_colours &&
         (options.task == Task::labels || (options.head == Activation::sigmoid && by_colour_.size() > 3));
}

Task MaskSurvey::task(const DatasetOptions& options) const {
  constexpr float kRounding = 0.02F;
  if (!holds_planes(options) || planes_.size() == 1) return Task::classes;
  const bool overlap = sums_.high > (1 + kRounding) * probability_scale();
  const bool fill = sums_.low >= (1 - kRounding) * probability_scale();
  if (overlap && options.head == Activation::softmax) {
    fail(
        "the channels of masks such as '{}' overlap, so they are independent labels, but the model ends in a Softmax, "
        "which gives each pixel one class. Export it with a Sigmoid or with neither.",
        probabilities_in_);
  }
  if (overlap || options.head == Activation::sigmoid || options.task == Task::labels) return Task::labels;
  return fill || options.head == Activation::softmax || options.task == Task::classes ? Task::classes : Task::labels;
}

float MaskSurvey::probability_scale() const {
  const Moments all = all_of(planes_);
  const float full_scale = has_mixed_levels_ ? full_scale_ : UINT8_MAX;
  if (all.low < 0 || all.high > full_scale) {
    fail(
        "targets such as '{}' are no labels, and with values from {} to {} no probabilities either. For such values "
        "use --loss mse or l1.",
        probabilities_in_, all.low, all.high);
  }
  return all.high <= 1 ? 1 : full_scale;
}

std::vector<double> MaskSurvey::plane_shares() const {
  std::vector<double> shares;
  for (const Moments& plane : planes_) shares.push_back(plane.mean() / probability_scale());
  if (shares.size() == 1) shares.insert(shares.begin(), 1 - shares.front());
  return shares;
}

// Programs often copy an image's no-data value to its mask, where it then is the background or the foreground.
void MaskSurvey::ignore_no_data(ClassMap& map) const {
  for (const auto& [index, colour] : no_data_) {
    const Label label = map.palette_colours ? colour : index;
    ClassMap exact = map;
    exact.nearest = false;
    if (exact.class_of(label) != ClassMap::kUnknown) continue;
    if (map.classes.empty() && (label == 0 || counts(map.palette_colours).size() <= 2)) {
      fail(
          "'{0}' declares {1} as no-data, but that may as well be a class. Give --ignore-label {1} if those pixels "
          "have "
          "no label, or else list the values of all classes with --classes.",
          counts(map.palette_colours).at(label).first_file, format_label(label));
    }
    map.ignored.push_back(label);
  }
}

void MaskSurvey::require_not_ruined(const ClassMap& map) const {
  const Counts& found = counts(map.palette_colours);
  if (!lossy_ || found.size() < 2) return;
  bool too_close = std::ranges::all_of(labels_of(found), [](Label label) { return distance(label, 0) <= kJpegNoise; });
  for (int a = 0; a < map.classes.size(); ++a) {
    for (int b = 0; b < a; ++b) too_close |= distance(map.label_for(a), map.label_for(b)) <= kJpegNoise;
  }
  if (too_close) {
    fail(
        "masks such as '{}' were saved as JPEG, which is lossy, and their labels are closer than its noise, so they "
        "cannot be told apart. Save them again from the originals, as PNG.",
        found.begin()->second.first_file);
  }
}

// Whether these masks have the colours of the palette that the map was made from, so that those say what is what.
bool MaskSurvey::shows_palette_of(const ClassMap& map) const {
  const std::set<Label> known = colours_in(map.palette);
  const bool has_colours = labels_of(by_index_) != labels_of(by_colour_);
  return (has_colours || first_unknown(by_index_, map) != nullptr) &&
         std::ranges::all_of(labels_of(by_colour_), [&](Label colour) { return known.contains(colour); });
}

// What the options say, in the terms that these masks are read in: indices or colours. It may have no classes.
ClassMap MaskSurvey::given_map(const DatasetOptions& options) const {
  ClassMap map = options.class_map.value_or(ClassMap{});
  if (std::ssize(map.classes) != std::max<int64_t>(2, options.target.channels)) map = {};
  if (!options.classes.empty()) {
    std::map<Label, Label> palette = std::move(map.palette);
    map = ClassMap::parse(options.classes);
    if (!map.palette_colours) map.palette = std::move(palette);
  }
  for (const std::string& word : split_at(',', options.ignore_label)) {
    if (const Label label = parse_label(word); std::ranges::count(map.ignored, label) == 0)
      map.ignored.push_back(label);
  }
  const bool by_colour = palettes_differ_ || std::ranges::any_of(labels_of(by_index_), is_colour) ||
                         std::ranges::any_of(map.ignored, is_colour);
  if (!map.palette.empty() && (by_colour || shows_palette_of(map))) return map.by_colours();
  map.palette_colours |= by_colour;
  return map;
}

ClassMap MaskSurvey::class_map(const DatasetOptions& options, std::vector<std::string>& warnings) const {
  const int64_t channels = options.target.channels;
  const size_t classes = std::max<int64_t>(2, channels);
  const bool is_listed = !options.classes.empty();
  ClassMap map = given_map(options);
  const bool lists_all_values = is_listed && std::ranges::any_of(map.classes, &ClassMap::Class::takes_the_rest);
  if (lists_all_values) require_apart_from_ignored(map);
  ignore_no_data(map);
  require_not_ruined(map);
  const Counts& found = counts(map.palette_colours);
  const bool has_edges = looks_smoothed(found, full_scale_) || (map.nearest && found.size() > classes);
  map.nearest = lossy_ || (classes == 2 && !is_listed && has_edges);
  if (map.classes.empty()) {
    map = inferred(map, channels, warnings);
    keep_apart_from_ignored(map);
    require_not_ruined(map);
  }
  if (map.classes.size() != classes) {
    fail("--classes lists {} classes, but the model has {}. Join values of one class with +, as in 0,1+2.",
         map.classes.size(), classes);
  }
  const bool is_indexed = !map.palette_colours && labels_of(by_index_) != labels_of(by_colour_);
  if (is_indexed && map.palette.empty() && colours_in(palette_).size() == palette_.size()) map.palette = palette_;
  if (tensors_ && !is_listed) add_class_numbers(map, found);

  const Counts::value_type* unknown =
      map.nearest && !is_listed ? first_stray_peak(found, map) : first_unknown(found, map);
  if (unknown == nullptr) {
    if (is_listed && !lists_all_values) keep_apart_from_ignored(map);
    return map;
  }
  if (is_listed) {
    fail(
        "the mask '{}' holds the value {}, which --classes does not list (all values: {}). Add it, or give it to "
        "--ignore-label.",
        unknown->second.first_file, format_label(unknown->first), list_labels(found));
  }
  fail(
      "the mask '{}' holds the value {}, which the masks that the model learns from did not ({}). Leave it out with "
      "--ignore-label, or list the values of each class with --classes, joined by + as in 0,1+255.",
      unknown->second.first_file, format_label(unknown->first), map.describe());
}

ClassMap MaskSurvey::inferred(ClassMap map, int64_t channels, std::vector<std::string>& warnings) const {
  const size_t classes = std::max<int64_t>(2, channels);
  Counts found = counts(map.palette_colours);
  std::erase_if(found, [&](const auto& entry) {
    return std::ranges::any_of(map.ignored,
                               [&](Label label) { return distance(label, entry.first) <= (lossy_ ? kJpegNoise : 0); });
  });
  if (found.empty() && white_pixels_ > 0) found[0] = {};
  if (found.empty()) fail("every pixel of the masks is ignored. Check --ignore-label.");
  std::vector<Label> labels = map.nearest ? peaks(found, classes) : labels_of(found);
  rank(labels);
  if (labels.size() > classes) fail_too_many(found, channels);
  if (map.nearest)
    warnings.emplace_back(
        "the masks are lossy or smoothed, so each pixel counts as the closest class. Exact masks train better.");

  map.classes.clear();
  const Label likely_foreground = full_scale_ == 1 || map.class_of(255) == ClassMap::kIgnored ? 1 : 255;
  if (classes == 2 && labels.size() == 1) labels = {0, labels[0] != 0 ? labels[0] : likely_foreground};
  if (std::ranges::all_of(labels, [&](Label label) { return label >= 0 && label < static_cast<Label>(classes); })) {
    map.classes = ClassMap::plain(classes).classes;
    return map;
  }
  if (const std::optional<Label> label = map.nearest ? std::nullopt : void_among(labels)) {
    fail(
        "the masks hold the values {0}, of which {1} looks like a mark for pixels with no label. If it is, give "
        "--ignore-label={1}. If it is a class, list the value of every class with --classes.",
        list_labels(found), *label);
  }
  if (labels.size() < classes) {
    fail(
        "the masks hold only {} values ({}) for the model's {} classes, and they are not class numbers, so it is "
        "unclear which is "
        "which. List the value of every class with --classes.",
        labels.size(), list_labels(found), classes);
  }
  for (Label label : labels) map.classes.push_back({.labels = {{label, label + 1}}});
  return map;
}

std::vector<int64_t> MaskSurvey::count_pixels(const ClassMap& map) const {
  std::vector<int64_t> pixels(map.classes.size() + 1);
  for (const auto& [label, count] : counts(map.palette_colours)) {
    const int index = map.class_of(label);
    (index < 0 ? pixels.back() : pixels[index]) += count.pixels;
  }
  const int white = map.class_of(white_of(map));
  (white < 0 ? pixels.back() : pixels[white]) += white_pixels_;
  return pixels;
}

}  // namespace ortrain::data
