// What the values of an image are like, found in passes that take little memory whatever its size.
#pragma once

#include <limits>

#include "data/raster/raster.h"

namespace ortrain::data {

// Of some values. NaN stands for no value, and does not count.
struct Moments {
  float low = std::numeric_limits<float>::infinity();
  float high = -std::numeric_limits<float>::infinity();
  double count = 0;
  double sum = 0;
  double squares = 0;  // Of the distances from the mean.

  double mean() const { return count == 0 ? 0 : sum / count; }
  double deviation() const;
  void add(const Moments& other);
  // Of the same values less `offset`, over `scale`.
  Moments rescaled(double offset, double scale) const;
};

// By channel.
std::vector<Moments> moments_of(const Raster& image);
// The same, but of an image with over 2^26 values only evenly spread parts are read.
std::vector<Moments> survey_values(const Raster& image);
Moments all_of(const std::vector<Moments>& channels);

// For each channel, its values at these percentiles, exactly as NumPy interpolates them. Takes three passes.
std::vector<std::vector<float>> percentiles_of(const Raster& image, const std::vector<float>& percents);

}  // namespace ortrain::data
