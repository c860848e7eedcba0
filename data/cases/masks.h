// What the masks of a set hold, and the task and the class map that follow from it.
#pragma once

#include <set>

#include "data/cases/dataset.h"
#include "data/cases/targets.h"

namespace ortrain::data {

class MaskSurvey {
 public:
  MaskSurvey() = default;
  // Of one mask, after as_mask().
  MaskSurvey(const Image& mask, const DatasetOptions& options);
  void add(const MaskSurvey& other);

  // How many outputs a model for these masks would have.
  int64_t likely_channels(const DatasetOptions& options) const;
  Task task(const DatasetOptions& options) const;

  // Whether the masks hold a share for each of the model's outputs, and no labels.
  bool holds_planes(const DatasetOptions& options) const;
  // What those are divided by, and their means.
  float probability_scale() const;
  std::vector<double> plane_shares() const;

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
  void add_to_planes(const float* pixel, int64_t pixels);
  void ignore_no_data(ClassMap& map) const;
  void require_not_ruined(const ClassMap& map) const;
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
  std::string probabilities_in_;               // The first such file.
  std::set<std::pair<Label, Label>> no_data_;  // The labels that files declare so, by index and by colour.
  std::vector<Moments> planes_;
  Moments sums_;                   // Of each pixel's channels.
  bool has_mixed_levels_ = false;  // Some value is neither 0 nor the largest.
  float full_scale_ = 1;
};

}  // namespace ortrain::data
