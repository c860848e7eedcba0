#include "data/raster/image.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"

namespace ortrain::data {
namespace {

Raster with_channel_count(const Raster& values, int64_t wanted, const Image& image) {
  const int64_t channels = values.channels();
  if (wanted == 0 || wanted == channels || values.shape().empty()) return values;
  if (!image.is_tensor && channels == 1 && wanted == 3) {
    return mapped(values, 3, [](const float* from, float* to, int64_t pixels) {
      for (int64_t i = 0; i < pixels; ++i) std::fill_n(to + 3 * i, 3, from[i]);
    });
  }
  if (!image.is_tensor && channels == 3 && wanted == 1) {
    return mapped(values, 1, [](const float* rgb, float* to, int64_t pixels) {
      // Rec. 601 luma, written so that a grey pixel keeps its exact value.
      for (int64_t i = 0; i < pixels; ++i, rgb += 3) {
        to[i] = rgb[1] + 0.299F * (rgb[0] - rgb[1]) + 0.114F * (rgb[2] - rgb[1]);
      }
    });
  }
  fail("'{}' has {} channels, but the model has {}. {}", image.name, channels, wanted,
       image.is_tensor ? "Store the array in the model's own layout, with samples along its first axis."
                       : "Only grey and colour are converted into each other: use a model with as many channels.");
}

Raster finite(const Raster& values, const std::string& name, std::optional<float> replacement) {
  return {values.shape(), [=](const Region& region, float* to) {
            values.read(region, to);
            for (float& value : std::span(to, element_count(region))) {
              if (std::isfinite(value)) continue;
              if (!replacement) {
                fail(
                    "'{}' holds values that are not finite (NaN or infinity), which would spread through the model. "
                    "Fill them in, or give --replace-nan VALUE.",
                    name);
              }
              value = *replacement;
            }
          }};
}

std::vector<float> by_channel(const std::vector<float>& given, int64_t channels, float otherwise, const char* option) {
  if (given.size() == channels) return given;
  if (given.size() > 1) {
    fail("{} has {} values, but the model's input has {} channels. Give one value, or one for each channel.", option,
         given.size(), channels);
  }
  return std::vector<float>(channels, given.empty() ? otherwise : given.front());
}

}  // namespace

Raster values_of(const Image& image) {
  if (!image.palette.empty()) {
    const bool grey = std::ranges::all_of(image.palette, [](Colour c) { return c[0] == c[1] && c[1] == c[2]; });
    const int channels = grey ? 1 : 3;
    return mapped(image.stored, channels,
                  [channels, palette = image.palette](const float* from, float* to, int64_t pixels) {
                    for (int64_t i = 0; i < pixels; ++i) {
                      const auto index = static_cast<size_t>(from[i]);
                      for (int c = 0; c < channels; ++c) *to++ = index < palette.size() ? palette[index][c] / 255.F : 0;
                    }
                  });
  }
  if (image.full_scale == 1) return image.stored;
  return {image.stored.shape(), [stored = image.stored, scale = image.full_scale](const Region& region, float* to) {
            stored.read(region, to);
            for (float& value : std::span(to, element_count(region))) value /= scale;
          }};
}

Raster adapted(const Image& image, const Preparation& preparation) {
  Raster result = values_of(image);
  if (!image.integers) result = finite(result, image.name, preparation.replace_nan);
  result = with_channel_count(result, preparation.channels, image);
  return preparation.resize.empty() ? result : resized(result, preparation.resize, Interpolation::linear);
}

Raster standardised(const Raster& image, const Preparation& preparation) {
  if (preparation.mean.empty() && preparation.std.empty()) return image;
  const std::vector<float> mean = by_channel(preparation.mean, image.channels(), 0, "--mean");
  const std::vector<float> deviation = by_channel(preparation.std, image.channels(), 1, "--std");
  if (!std::ranges::all_of(deviation, [](float value) { return value > 0; })) fail("--std takes values above 0.");
  return mapped(image, image.channels(), [=](const float* from, float* to, int64_t pixels) {
    for (int64_t i = 0; i < pixels; ++i) {
      for (size_t c = 0; c < mean.size(); ++c) *to++ = (*from++ - mean[c]) / deviation[c];
    }
  });
}

Raster prepare(const Image& image, const Preparation& preparation) {
  const Raster result = adapted(image, preparation);
  return image.is_tensor ? result : standardised(result, preparation);
}

}  // namespace ortrain::data
