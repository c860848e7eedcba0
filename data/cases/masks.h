// What the masks of a set hold, the class map that follows from it, and masks as a model's targets.
#pragma once

#include <algorithm>
#include <limits>

#include "data/cases/dataset.h"

namespace ortrain::data {

// The lowest and the highest of some values.
struct Span {
  float low = std::numeric_limits<float>::infinity();
  float high = -std::numeric_limits<float>::infinity();

  void add(const Span& other) { *this = {std::min(low, other.low), std::max(high, other.high)}; }
  static Span of(const Raster& raster);
};

class MaskSurvey {
 public:
  MaskSurvey() = default;
  // Of one mask, for a model with `channels` outputs.
  MaskSurvey(const Image& mask, int64_t channels);
  void add(const MaskSurvey& other);

  // Whether the masks hold a share for each class, and no labels.
  bool holds_probabilities() const { return !probabilities_in_.empty(); }
  // What probabilities are divided by.
  float probability_scale() const;

  // From the options if they give one for as many classes, and then any other label is an Error. Else from the labels
  // found.
  ClassMap class_map(const DatasetOptions& options, std::vector<std::string>& warnings) const;
  // The pixels of each class, and last those that are ignored.
  std::vector<int64_t> count_pixels(const ClassMap& map) const;

  struct Count {
    int64_t pixels = 0;
    std::string first_file;
  };
  using Counts = std::map<Label, Count>;

 private:
  const Counts& counts(bool palette_colours) const { return palette_colours ? by_colour_ : by_index_; }
  ClassMap given_map(const DatasetOptions& options) const;
  bool shows_palette_of(const ClassMap& map) const;
  ClassMap inferred(ClassMap map, int64_t channels, std::vector<std::string>& warnings) const;

  Counts by_index_;  // The two differ for palettes alone.
  Counts by_colour_;
  std::map<Label, Label> palette_;  // The colours of the indices in use.
  int64_t white_pixels_ = 0;        // Of 1-bit masks. Their white is whatever the other masks use, and so is no label.
  bool tensors_ = false;
  bool palettes_differ_ = false;
  bool lossy_ = false;
  std::string probabilities_in_;  // The first such file.
  Span span_;
  float full_scale_ = 1;
};

// One channel that holds the class of each pixel, or ClassMap::kIgnored.
Raster classes_of(const Image& mask, const ClassMap& map);
// These turn classes into Sample::target and Sample::weight.
Raster one_hot(const Raster& classes, int64_t channels);
Raster counted_pixels(const Raster& classes);

}  // namespace ortrain::data
