// Masks as a model's targets.
#pragma once

#include "data/cases/class_map.h"

namespace ortrain::data {

// A file's image as a mask: whole numbers that were stored with a slope are whole again, and no-data is a number.
Image as_mask(Image image);

// The labels of a mask, pixel by pixel.
class Labeller {
 public:
  Labeller(const Image& mask, bool palette_colours);
  Label operator()(const float* pixel) const;

 private:
  int64_t channels_;
  float full_scale_;
  std::vector<Colour> palette_;
};

bool is_black_and_white(const Image& mask);
// What the white of such a mask stands for.
Label white_of(const ClassMap& map);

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

// One channel that holds each pixel's class plus one, or 0 if it is ignored, as padding then is too.
Raster classes_of(const Image& mask, const ClassMap& map);
// These turn it into Sample::target and Sample::weight.
Raster one_hot(const Raster& classes, int64_t channels);
Raster counted_pixels(const Raster& classes);
// Goes through it in order. The class is ClassMap::kIgnored for pixels that do not count.
void for_each_class_run(const Raster& classes,
                        const std::function<void(int number, int64_t first, int64_t pixels)>& visit);

}  // namespace ortrain::data
