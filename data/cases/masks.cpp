#include "data/cases/masks.h"

#include <cmath>
#include <set>

#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

using Counts = MaskSurvey::Counts;

constexpr int64_t kPiece = 1 << 16;
constexpr size_t kMostLabels = 70000;  // All that 16 bits hold. A photograph given as a mask stops counting here.
constexpr int64_t kJpegNoise = 40;     // Labels closer than this are one in a lossy mask.

bool is_colour(Label label) { return label >= kFirstColour; }
bool is_black_and_white(const Image& mask) {
  return mask.one_bit && mask.palette.empty() && mask.stored.channels() == 1;
}

// What the white of a 1-bit mask stands for.
Label white_of(const ClassMap& map) {
  if (map.class_of(255) >= 0) return 255;
  return map.class_of(1) >= 0 ? 1 : map.label_for(static_cast<int>(map.classes.size()) - 1);
}

// How a pixel of a mask is read as a label.
class Labeller {
 public:
  Labeller(const Image& mask, bool palette_colours) : channels_(mask.stored.channels()), full_scale_(mask.full_scale) {
    // A grey palette is only how BMP and GIF store grey.
    const std::vector<Colour>& palette = mask.palette;
    const bool grey = std::ranges::all_of(palette, [](Colour colour) { return label_of(colour) < kFirstColour; });
    if (palette_colours || (grey && std::ranges::adjacent_find(palette, std::not_equal_to()) != palette.end()))
      palette_ = palette;
  }

  Label operator()(const float* pixel) const {
    if (channels_ == 3 && (pixel[0] != pixel[1] || pixel[1] != pixel[2])) {
      const auto part = [&](int c) {
        return static_cast<uint8_t>(std::lround(std::clamp(pixel[c] / full_scale_, 0.F, 1.F) * 255));
      };
      return label_of({part(0), part(1), part(2)});
    }
    const Label value = std::llround(std::clamp(*pixel, -0x1p39F, 0x1p39F));
    return value >= 0 && value < std::ssize(palette_) ? label_of(palette_[value]) : value;
  }

 private:
  int64_t channels_;
  float full_scale_;
  std::vector<Colour> palette_;
};

// Masks are mostly runs of equal pixels, which need one look each.
template <typename Visit>
void for_each_equal_run(const float* pixel, int64_t pixels, int64_t channels, const Visit& visit) {
  for (const float* const end = pixel + pixels * channels; pixel < end;) {
    const float* next = pixel + channels;
    while (next < end && *next == *(next - channels)) ++next;
    const int64_t count = (next - pixel) / channels;
    visit(pixel, count);
    pixel += count * channels;
  }
}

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

}  // namespace

Span Span::of(const Raster& raster) {
  Span span;
  for_each_piece(whole(raster.shape()), kPiece, [&](const Region& piece) {
    const Tensor values = raster.read(piece);
    for (float value : values.floats()) span.add({value, value});
  });
  return span;
}

MaskSurvey::MaskSurvey(const Image& mask, int64_t channels)
    : tensors_(mask.is_tensor), lossy_(mask.lossy), full_scale_(mask.one_bit ? 255 : mask.full_scale) {
  const int64_t stored = mask.stored.channels();
  const bool colour = stored == 3 && !mask.is_tensor && (mask.integers || channels != 3);
  if (stored != 1 && stored != channels && !colour) {
    fail("the mask '{}' has {} channels. It needs one with labels, colours, or one for each of the model's {}.",
         mask.name, stored, channels);
  }
  bool labels = stored == 1 || colour;
  const Labeller by_index(mask, false);
  const Labeller by_colour(mask, true);
  for_each_piece(whole(mask.stored.shape()), kPiece, [&](const Region& piece) {
    const Tensor values = mask.stored.read(piece);
    for_each_equal_run(values.floats().data(), values.size() / stored, stored, [&](const float* pixel, int64_t pixels) {
      for (float value : std::span(pixel, stored)) {
        if (!std::isfinite(value))
          fail(
              "the mask '{}' holds values that are not finite (NaN or infinity). Give those pixels a label, and that "
              "to --ignore-label.",
              mask.name);
        span_.add({value, value});
        if (value != std::floor(value)) labels = false;
      }
      if (!labels) return;
      if (is_black_and_white(mask) && *pixel == 1) {
        white_pixels_ += pixels;
        return;
      }
      tally(by_index_, by_index(pixel), pixels, mask.name);
      tally(by_colour_, by_colour(pixel), pixels, mask.name);
      if (!mask.palette.empty()) palette_[std::llround(*pixel)] = by_colour(pixel);
    });
  });
  if (labels) return;
  if (stored != channels) {
    fail("the mask '{}' holds fractions, but the model has {} classes. Give whole labels, or a channel for each class.",
         mask.name, channels);
  }
  probabilities_in_ = mask.name;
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
  span_.add(other.span_);
  full_scale_ = std::max(full_scale_, other.full_scale_);
}

float MaskSurvey::probability_scale() const {
  if (span_.low < 0 || span_.high > full_scale_) {
    fail(
        "targets such as '{}' are no labels, and with values from {} to {} no probabilities either. For such values "
        "use "
        "--loss mse or l1.",
        probabilities_in_, span_.low, span_.high);
  }
  return span_.high <= 1 ? 1 : full_scale_;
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
  const Counts& found = counts(map.palette_colours);
  const bool has_edges = looks_smoothed(found, full_scale_) || (map.nearest && found.size() > classes);
  map.nearest = lossy_ || (classes == 2 && !is_listed && has_edges);
  if (map.classes.empty()) map = inferred(map, channels, warnings);
  if (map.classes.size() != classes) {
    fail("--classes lists {} classes, but the model has {}. Join values of one class with +, as in 0,1+2.",
         map.classes.size(), classes);
  }
  const bool is_indexed = !map.palette_colours && labels_of(by_index_) != labels_of(by_colour_);
  if (is_indexed && map.palette.empty() && colours_in(palette_).size() == palette_.size()) map.palette = palette_;
  if (tensors_ && !is_listed) add_class_numbers(map, found);

  const Counts::value_type* unknown =
      map.nearest && !is_listed ? first_stray_peak(found, map) : first_unknown(found, map);
  if (unknown == nullptr) return map;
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

Raster classes_of(const Image& mask, const ClassMap& map) {
  const std::optional<Label> white = is_black_and_white(mask) ? std::optional(white_of(map)) : std::nullopt;
  return mapped(
      mask.stored, 1,
      [map, white, labeller = Labeller(mask, map.palette_colours), channels = mask.stored.channels(), name = mask.name](
          const float* from, float* to, int64_t pixels) {
        for_each_equal_run(from, pixels, channels, [&](const float* pixel, int64_t count) {
          const int index = map.class_of(white && *pixel == 1 ? *white : labeller(pixel));
          if (index == ClassMap::kUnknown) {
            fail("the mask '{}' holds the value {}, which belongs to no class. If the file has changed, start again.",
                 name, format_label(labeller(pixel)));
          }
          to = std::fill_n(to, count, index);
        });
      });
}

Raster one_hot(const Raster& classes, int64_t channels) {
  return mapped(classes, channels, [channels](const float* from, float* to, int64_t pixels) {
    const int64_t first = channels == 1 ? 1 : 0;
    for (int64_t i = 0; i < pixels; ++i) {
      for (int64_t c = 0; c < channels; ++c) *to++ = from[i] == first + c ? 1 : 0;
    }
  });
}

Raster counted_pixels(const Raster& classes) {
  return mapped(classes, 1, [](const float* from, float* to, int64_t pixels) {
    for (int64_t i = 0; i < pixels; ++i) to[i] = from[i] >= 0 ? 1 : 0;
  });
}

}  // namespace ortrain::data
