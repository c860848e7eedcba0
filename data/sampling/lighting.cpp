#include "data/sampling/lighting.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numbers>
#include <numeric>

#include "data/raster/vectors.h"
#include "runtime/error.h"

namespace ortrain::data {
namespace {

Raster blurred_along(const Raster& image, size_t axis, const std::vector<float>& weights) {
  const int64_t radius = std::ssize(weights) / 2;
  Region wider = whole(image.shape());
  wider[axis] = {-radius, wider[axis].end + radius};
  const auto needs = [=](Region region) {
    region[axis].end += 2 * radius;
    return region;
  };
  const auto compute = [=](const Region& region, const Region& box, const float* from, float* to) {
    const int64_t inner = packed_strides(shape_of(region))[axis];
    const int64_t count = region[axis].size() * inner;
    for (const float* const end = to + element_count(region); to < end; to += count, from += box[axis].size() * inner) {
      std::fill_n(to, count, 0.F);
      for (size_t tap = 0; tap < weights.size(); ++tap) {
        const float weight = weights[tap];
        for (int64_t i = 0; i < count; ++i) to[i] += weight * from[tap * inner + i];
      }
    }
  };
  return derived(window(image, wider), image.shape(), needs, compute);
}

Raster blurred(Raster image, double deviation) {
  const auto radius = static_cast<int64_t>(std::lround(3 * deviation));
  if (radius == 0) return image;
  std::vector<float> weights;
  for (int64_t tap = -radius; tap <= radius; ++tap)
    weights.push_back(std::exp(-0.5 * tap * tap / (deviation * deviation)));
  const float sum = std::reduce(weights.begin(), weights.end());
  for (float& weight : weights) weight /= sum;
  const size_t axes = image.extent().size();
  for (size_t axis = axes - std::min<size_t>(axes, 2); axis < axes; ++axis) image = blurred_along(image, axis, weights);
  return image;
}

// Turns colours about the line of greys.
Raster with_hue_turned(const Raster& image, double share) {
  if (image.channels() != 3)
    fail("--augment hue is for colour, and the model takes {} channels. Leave it out.", image.channels());
  const double angle = 2 * std::numbers::pi * share;
  const auto weight = [&](int step) {
    return static_cast<float>((1 + 2 * std::cos(angle + step * 2 * std::numbers::pi / 3)) / 3);
  };
  return changed(image, [own = weight(0), next = weight(1), last = weight(2)](float* rgb, int64_t pixels) {
    for (int64_t i = 0; i < pixels; ++i, rgb += 3) {
      const std::array old = {rgb[0], rgb[1], rgb[2]};
      for (int c = 0; c < 3; ++c) rgb[c] = own * old[c] + next * old[(c + 1) % 3] + last * old[(c + 2) % 3];
    }
  });
}

// The lowest and the highest value of all images stay as they are.
Raster with_gamma(const Raster& image, float power, const Moments& values) {
  const float low = values.count > 0 ? values.low : 0;
  const float span = values.count > 0 && values.high > low ? values.high - low : 1;
  return changed(image, [=, channels = image.channels()](float* first, int64_t pixels) {
    const std::span all(first, pixels * channels);
    for (float& value : all) value = (value - low) / span;
    raise_to(first, std::ssize(all), power);
    for (float& value : all) value = value * span + low;
  });
}

// The mean over a coarse grid of pixels, about which contrast is changed.
class RoughMean {
 public:
  explicit RoughMean(Raster image) : image_(std::move(image)), grid_(image_.extent()) {
    for (int64_t& side : grid_) side = std::min<int64_t>(side, 32);
  }

  // `values` are those of `region`. If that is the whole image, it need not be made again.
  float get(const Region& region, const float* values) {
    const std::lock_guard lock(mutex_);
    if (mean_) return *mean_;
    const Shape& shape = image_.shape();
    std::vector<float> picked;
    if (region == whole(shape)) {
      pick(0, values, packed_strides(shape), picked);
    } else {
      picked.resize(element_count(grid_) * image_.channels());
      resized(image_, grid_, Interpolation::nearest)
          .read(whole(with_channels(grid_, image_.channels())), picked.data());
    }
    return *(mean_ = static_cast<float>(std::accumulate(picked.begin(), picked.end(), 0.0) / std::ssize(picked)));
  }

 private:
  void pick(size_t axis, const float* values, const Shape& strides, std::vector<float>& picked) const {
    if (axis == grid_.size()) {
      picked.insert(picked.end(), values, values + image_.channels());
      return;
    }
    for (int64_t index = 0; index < grid_[axis]; ++index)
      pick(axis + 1, values + nearest_index(index, image_.shape()[axis], grid_[axis]) * strides[axis], strides, picked);
  }

  Raster image_;
  Shape grid_;
  std::mutex mutex_;
  std::optional<float> mean_;
};

// An amount for each channel, repeated for a stretch of pixels and one more, so that a stretch may begin at any
// channel.
constexpr int64_t kStretchPixels = 128;

std::vector<float> amounts(double amount, bool is_relative, const std::vector<Moments>& values, int64_t channels) {
  std::vector<float> pattern((kStretchPixels + 1) * channels, static_cast<float>(amount));
  for (int64_t c = 0; is_relative && c < std::min(channels, std::ssize(values)); ++c) {
    const auto deviation = static_cast<float>(values[c].deviation());
    for (size_t at = c; at < pattern.size(); at += channels) pattern[at] *= deviation;
  }
  return pattern;
}

Raster exposed(const Raster& image, const Augmentation& wanted, const std::vector<Moments>& values, Dice dice) {
  const int64_t channels = image.channels();
  const auto gain = static_cast<float>(1 + dice.either_way(wanted.contrast, kContrast));
  const auto offsets =
      amounts(dice.either_way(wanted.brightness, kBrightness), wanted.brightness_is_relative, values, channels);
  const auto noises = amounts(wanted.noise, wanted.noise_is_relative, values, channels);
  return {image.shape(), [=, has_noise = wanted.noise > 0, mean = std::make_shared<RoughMean>(image)](
                             const Region& region, float* to) {
            image.read(region, to);
            const float base = gain == 1 ? 0 : (1 - gain) * mean->get(region, to);
            const float factor = gain;
            std::vector<float> draws(kStretchPixels * channels);
            for_each_run(region, image.shape(), [&](int64_t first, int64_t total) {
              const float* offset = &offsets[first % channels];
              const float* noise = &noises[first % channels];
              for (int64_t done = 0, count = 0; done < total; done += count, to += count) {
                count = std::min(std::ssize(draws), total - done);
                float* const value = to;
                for (int64_t i = 0; i < count; ++i) value[i] = value[i] * factor + (base + offset[i]);
                if (!has_noise) continue;
                draw_gaussians(subkey(dice.key, kNoise), first + done, count, draws.data());
                for (int64_t i = 0; i < count; ++i) value[i] += noise[i] * draws[i];
              }
            });
          }};
}

}  // namespace

Raster relit(const Raster& image, const Augmentation& wanted, const std::vector<Moments>& values, Dice dice) {
  Raster result = blurred(image, wanted.blur * uniform(dice.key, kBlur));
  if (wanted.hue > 0) result = with_hue_turned(result, dice.either_way(wanted.hue, kHue));
  if (wanted.gamma > 0)
    result =
        with_gamma(result, static_cast<float>(std::pow(1 + wanted.gamma, dice.either_way(1, kGamma))), all_of(values));
  if (wanted.brightness > 0 || wanted.contrast > 0 || wanted.noise > 0) result = exposed(result, wanted, values, dice);
  return result;
}

}  // namespace ortrain::data
