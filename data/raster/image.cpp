#include "data/raster/image.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "data/raster/statistics.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

using Kind = Normalisation::Kind;

constexpr float kNoValue = std::numeric_limits<float>::quiet_NaN();

Raster with_channel_count(const Raster& values, int64_t wanted, const Image& image) {
  const int64_t channels = values.channels();
  if (wanted == 0 || wanted == channels || values.shape().empty()) return values;
  if (!image.is_tensor && channels == 1 && wanted == 3) return channels_of(values, {0, 0, 0});
  if (!image.is_tensor && !image.is_measurement && channels == 3 && wanted == 1) {
    return mapped(values, 1, [](const float* rgb, float* to, int64_t pixels) {
      // Rec. 601 luma, written so that a grey pixel keeps its exact value.
      for (int64_t i = 0; i < pixels; ++i, rgb += 3) {
        to[i] = rgb[1] + 0.299F * (rgb[0] - rgb[1]) + 0.114F * (rgb[2] - rgb[1]);
      }
    });
  }
  fail("'{}' has {} channels, but the model has {}. {}", image.name, channels, wanted,
       image.is_tensor     ? "Store the array in the model's own layout, with samples along its first axis."
       : channels > wanted ? "Choose among them with --bands, or use a model with as many channels."
                           : "Only grey and colour are converted into each other: use a model with as many channels.");
}

// Whether a pixel, by its stored values, is no-data. In 8 and 16 bits without a sign a single band may well have that
// value, so there all must.
class NoDataTest {
 public:
  explicit NoDataTest(const Image& image)
      : value_(*image.no_data),
        channels_(image.stored.channels()),
        needs_all_(image.integers && value_ >= 0 && value_ <= UINT16_MAX) {}

  bool operator()(const float* pixel) const {
    const auto count = std::count_if(pixel, pixel + channels_, [&](float value) {
      return value == value_ || (std::isnan(value) && std::isnan(value_));
    });
    return needs_all_ ? count == channels_ : count > 0;
  }

 private:
  float value_;
  int64_t channels_;
  bool needs_all_;
};

bool may_lack_values(const Image& image) { return !image.integers || (image.no_data && image.palette.empty()); }

Raster with_gaps(const Image& image, bool may_replace) {
  const int64_t channels = image.stored.channels();
  const std::optional<NoDataTest> is_no_data = image.no_data ? std::optional(NoDataTest(image)) : std::nullopt;
  const Raster marked = changed(image.stored, [=, name = image.name](float* values, int64_t pixels) {
    const std::span all(values, pixels * channels);
    const auto is_finite = [](float value) { return std::abs(value) <= std::numeric_limits<float>::max(); };
    if (!is_no_data && std::ranges::count_if(all, is_finite) == std::ssize(all)) return;
    for (float* pixel = values; pixel < values + all.size(); pixel += channels) {
      if (is_no_data && (*is_no_data)(pixel)) {
        std::fill_n(pixel, channels, kNoValue);
      } else if (!std::all_of(pixel, pixel + channels, is_finite)) {
        if (!may_replace) {
          fail(
              "'{}' holds values that are not finite (NaN or infinity), which would spread through the model. "
              "Fill them in, or give --replace-nan VALUE.",
              name);
        }
        std::replace_if(pixel, pixel + channels, std::not_fn(is_finite), kNoValue);
      }
    }
  });
  return divided(marked, image.full_scale);
}

std::vector<float> by_channel(const std::vector<float>& given, int64_t channels, float otherwise, const char* option) {
  if (given.size() == channels) return given;
  if (given.size() > 1) {
    fail("{} has {} values, but the model's input has {} channels. Give one value, or one for each channel.", option,
         given.size(), channels);
  }
  return std::vector<float>(channels, given.empty() ? otherwise : given.front());
}

// The levels are repeated for some pixels, so that the loop is long enough for vectors.
void apply(const Levels& levels, float* values, int64_t pixels) {
  constexpr int64_t kPixels = 64;
  const auto channels = std::ssize(levels.offsets);
  std::vector<float> offsets;
  std::vector<float> scales;
  for (int64_t i = 0; i < std::min(kPixels, pixels); ++i) {
    offsets.insert(offsets.end(), levels.offsets.begin(), levels.offsets.end());
    scales.insert(scales.end(), levels.scales.begin(), levels.scales.end());
  }
  for (int64_t done = 0; done < pixels; done += kPixels, values += kPixels * channels) {
    const int64_t count = std::min(kPixels, pixels - done) * channels;
    for (int64_t i = 0; i < count; ++i) values[i] = (values[i] - offsets[i]) / scales[i];
  }
}

Raster filled(const Raster& values, std::vector<float> fill) {
  return changed(values, [fill = std::move(fill)](float* value, int64_t pixels) {
    const std::span all(value, pixels * fill.size());
    if (std::ranges::count_if(all, [](float one) { return std::isnan(one); }) == 0) return;
    for (size_t i = 0; i < all.size(); ++i) {
      if (std::isnan(all[i])) all[i] = fill[i % fill.size()];
    }
  });
}

// Floats and signed integers have no full scale to go by.
void require_depth(const Image& image, float full_scale, float wanted) {
  const bool is_deep = full_scale > UINT8_MAX;
  if (wanted == 0 || full_scale == 1 || is_deep == (wanted > UINT8_MAX)) return;
  fail(
      "'{}' has values up to {}, and the model takes raw pixels, it seems up to {}. Give --normalize stored to feed "
      "them as they are, or --std {:.6g} to bring them to that range.",
      image.name, full_scale, wanted, 1 / wanted);
}

class LazyLevels {
 public:
  LazyLevels(Image image, Preparation preparation, std::optional<Levels> known)
      : image_(std::move(image)), preparation_(std::move(preparation)), levels_(std::move(known)) {}

  const Levels& get() {
    const std::lock_guard lock(mutex_);
    if (!levels_) levels_ = find_levels(image_, preparation_);
    return *levels_;
  }

 private:
  Image image_;
  Preparation preparation_;
  std::optional<Levels> levels_;
  std::mutex mutex_;
};

Raster normalised(const Raster& values, const std::shared_ptr<LazyLevels>& levels, bool clips) {
  return changed(values, [levels, clips, channels = values.channels()](float* value, int64_t pixels) {
    apply(levels->get(), value, pixels);
    if (!clips) return;
    for (float& one : std::span(value, pixels * channels)) one = std::clamp(one, 0.F, 1.F);
  });
}

}  // namespace

Raster values_of(const Image& image) {
  if (image.palette.empty()) return divided(image.stored, image.full_scale);
  const bool grey = std::ranges::all_of(image.palette, [](Colour c) { return c[0] == c[1] && c[1] == c[2]; });
  const int channels = grey ? 1 : 3;
  std::vector<uint8_t> table(256 * channels);
  for (size_t index = 0; index < std::min<size_t>(image.palette.size(), 256); ++index)
    std::copy_n(image.palette[index].begin(), channels, &table[index * channels]);
  return divided(looked_up(image.stored, channels, std::move(table)), 255);
}

Raster valid_pixels(const Image& image) {
  if (!image.no_data) return {};
  return mapped(image.stored, 1,
                [is_no_data = NoDataTest(image), channels = image.stored.channels()](const float* from, float* to,
                                                                                     int64_t pixels) {
                  for (int64_t i = 0; i < pixels; ++i) to[i] = is_no_data(from + i * channels) ? 0 : 1;
                });
}

std::pair<float, float> parse_interval(std::string_view words, std::string_view option) {
  const std::vector<std::string> ends = split_at(':', words);
  const float low = ends.size() == 2 ? to_number<float>(ends[0]).value_or(kNoValue) : kNoValue;
  const float high = ends.size() == 2 ? to_number<float>(ends[1]).value_or(kNoValue) : kNoValue;
  if (!(low < high) || !std::isfinite(high - low))
    fail("{} takes two numbers as LOW:HIGH, the lower first, and not '{}'.", option, words);
  return {low, high};
}

Normalisation Normalisation::parse(std::string_view words) {
  if (words.empty() || words == "none" || words == "scaled") return {};
  if (words == "zscore") return {Kind::zscore};
  if (words == "stored") return {Kind::stored};
  if (words == "percentile") return {Kind::percentile, 1, 99};
  const std::string_view name = words.substr(0, words.find('='));
  if (name == words || (name != "percentile" && name != "window"))
    fail("--normalize takes zscore, percentile=LOW:HIGH, window=LOW:HIGH, scaled, stored or none, and not '{}'.",
         words);
  const auto [low, high] = parse_interval(words.substr(name.size() + 1), text("--normalize {}", name));
  if (name == "window") return {Kind::window, low, high};
  if (low < 0 || high > 100) fail("--normalize percentile takes percentages from 0 to 100, as in percentile=1:99.");
  return {Kind::percentile, low, high};
}

std::string Normalisation::to_string() const {
  if (kind == Kind::none) return "none";
  if (kind == Kind::zscore) return "zscore";
  if (kind == Kind::stored) return "stored";
  return text("{}={}:{}", kind == Kind::window ? "window" : "percentile", low, high);
}

Preparation steps_for(const Image& image, const Preparation& preparation) {
  if (!image.is_tensor || preparation.prepared == false) return preparation;
  if (preparation.prepared) return {.channels = preparation.channels, .replace_nan = preparation.replace_nan};
  if (!preparation.mean.empty() || !preparation.std.empty() || preparation.normalisation != Normalisation{} ||
      !preparation.spacing.empty()) {
    fail(
        "'{}' is an array, and images are prepared for this model by --normalize, --spacing, --mean or --std. Give "
        "--prepared true if it is the network's input already, or --prepared false to have that done to it.",
        image.name);
  }
  return preparation;
}

Raster measured(const Image& image, const Preparation& preparation) {
  const Raster values =
      may_lack_values(image) ? with_gaps(image, preparation.replace_nan.has_value()) : values_of(image);
  return with_channel_count(values, preparation.channels, image);
}

Levels find_levels(const Image& image, const Preparation& preparation) {
  const auto [kind, low, high] = preparation.normalisation;
  const Raster values = measured(image, preparation);
  Levels levels;
  // A constant channel becomes zeros.
  const auto add = [&](double offset, double scale) {
    levels.offsets.push_back(static_cast<float>(offset));
    levels.scales.push_back(scale > 0 ? static_cast<float>(scale) : 1);
  };
  if (kind == Kind::zscore) {
    for (const Moments& channel : moments_of(values)) add(channel.mean(), channel.deviation());
  } else if (kind == Kind::percentile) {
    for (const std::vector<float>& ends : percentiles_of(values, {low, high})) add(ends[0], ends[1] - ends[0]);
  } else if (kind != Kind::none) {
    const float full_scale = image.palette.empty() ? image.full_scale : 255;
    require_depth(image, full_scale, preparation.model_full_scale);
    for (int64_t c = 0; c < values.channels(); ++c)
      add(low / full_scale, (kind == Kind::window ? high - low : 1) / full_scale);
  }
  return levels;
}

Shape prepared_extent(const Image& image, const Shape& extent, const Preparation& preparation) {
  constexpr double kLongestSide = 0x1p31;
  const std::vector<double>& wanted = preparation.spacing;
  if (wanted.empty()) return preparation.resize.empty() ? extent : preparation.resize;
  if (!preparation.resize.empty()) fail("--resize and --spacing both say what size the images get. Leave one out.");
  if ((wanted.size() != 1 && wanted.size() != extent.size()) || !(std::ranges::min(wanted) > 0))
    fail("--spacing takes one positive size, or one for each of the images' {} axes, in their order.", extent.size());
  const std::vector<double> present = image.placement ? image.placement->spacing(extent.size()) : std::vector<double>{};
  if (present.empty()) {
    fail(
        "'{}' does not say how large its pixels are, so it cannot be resampled to a spacing. Save it with its "
        "spacing, as NIfTI, OME-TIFF, OME-Zarr or GeoTIFF.",
        image.name);
  }
  Shape result;
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    const double side = std::round(extent[axis] * present[axis] / wanted[axis % wanted.size()]);
    if (!(side < kLongestSide))
      fail("'{}' has a spacing of {}, far from --spacing. Give that in the file's unit.", image.name, present[axis]);
    result.push_back(std::max<int64_t>(1, static_cast<int64_t>(side)));
  }
  return result;
}

Raster adapted(const Image& image, const Preparation& preparation, const std::optional<Levels>& levels) {
  Raster result = measured(image, preparation);
  const int64_t channels = result.channels();
  if (may_lack_values(image) && preparation.replace_nan)
    result = filled(result, std::vector(channels, *preparation.replace_nan));
  if (const Kind kind = preparation.normalisation.kind; kind != Kind::none)
    result = normalised(result, std::make_shared<LazyLevels>(image, preparation, levels), kind == Kind::window);
  // The model sees no-data as zeros.
  if (image.no_data && !preparation.replace_nan)
    result = filled(result, by_channel(preparation.mean, channels, 0, "--mean"));
  return resized(result, prepared_extent(image, result.extent(), preparation), Interpolation::linear);
}

Raster standardised(const Raster& image, const Preparation& preparation) {
  if (preparation.mean.empty() && preparation.std.empty()) return image;
  const Levels levels{by_channel(preparation.mean, image.channels(), 0, "--mean"),
                      by_channel(preparation.std, image.channels(), 1, "--std")};
  if (!std::ranges::all_of(levels.scales, [](float value) { return value > 0; })) fail("--std takes values above 0.");
  return changed(image, [levels](float* values, int64_t pixels) { apply(levels, values, pixels); });
}

Raster prepare(const Image& image, const Preparation& preparation) {
  const Preparation steps = steps_for(image, preparation);
  return standardised(adapted(image, steps), steps);
}

Raster restored(const Raster& input, const Image& source, const Preparation& preparation) {
  const Preparation steps = steps_for(source, preparation);
  const int64_t channels = input.channels();
  const Levels levels = find_levels(source, steps);
  Levels inverse{by_channel(steps.mean, channels, 0, "--mean"), by_channel(steps.std, channels, 1, "--std")};
  for (size_t c = 0; c < levels.scales.size(); ++c) {
    inverse.offsets[c] = inverse.offsets[c] * levels.scales[c] + levels.offsets[c];
    inverse.scales[c] *= levels.scales[c];
  }
  return changed(input, [=](float* values, int64_t pixels) {
    for (int64_t i = 0; i < pixels * channels; ++i)
      values[i] = values[i] * inverse.scales[i % channels] + inverse.offsets[i % channels];
  });
}

}  // namespace ortrain::data
