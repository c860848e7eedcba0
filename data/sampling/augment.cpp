#include "data/sampling/augment.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "runtime/error.h"
#include "runtime/random.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

struct Amount {
  std::string_view name;
  float Augmentation::* field;
  float usual;
  float most;
};

constexpr Amount kAmounts[] = {{"rotate", &Augmentation::rotation, 15, 180},
                               {"shift", &Augmentation::shift, 0.1F, 1},
                               {"shear", &Augmentation::shear, 10, 60},
                               {"zoom", &Augmentation::zoom, 0.2F, 0.9F},
                               {"brightness", &Augmentation::brightness, 0.1F, 1e6F},
                               {"contrast", &Augmentation::contrast, 0.2F, 1},
                               {"noise", &Augmentation::noise, 0.03F, 1e6F}};

Fill parse_fill(std::string_view name) {
  constexpr std::string_view kNames[] = {"reflect", "nearest", "wrap", "constant"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == std::end(kNames)) fail("--augment has no fill '{}'. Choose reflect, nearest, wrap or constant.", name);
  return static_cast<Fill>(found - kNames);
}

// Each choice has a number of its own, so that turning one on leaves the others as they were.
enum Choice : uint64_t {
  kTurn,
  kAngle,
  kShear,
  kZoom,
  kShiftDown,
  kShiftRight,
  kBrightness,
  kContrast,
  kNoise,
  kFlip = 16,
  kCrop = 32
};

struct Dice {
  uint64_t key;

  bool coin(uint64_t choice) const { return uniform(key, choice) < 0.5F; }
  int64_t below(int64_t count, uint64_t choice) const { return static_cast<int64_t>(subkey(key, choice) % count); }
  double either_way(float most, uint64_t choice) const { return (2.0 * uniform(key, choice) - 1) * most; }
};

// Takes a place in the result, from the centre of the crop, to the place in the source.
struct Warp {
  std::array<double, 4> matrix;
  std::array<double, 2> shift;  // In shares of the crop.
};

std::optional<Warp> draw_warp(const Augmentation& wanted, Dice dice) {
  if (wanted.rotation == 0 && wanted.shear == 0 && wanted.zoom == 0 && wanted.shift == 0) return std::nullopt;
  constexpr double kDegree = std::numbers::pi / 180;
  const double angle = dice.either_way(wanted.rotation, kAngle) * kDegree;
  const double slant = std::tan(dice.either_way(wanted.shear, kShear) * kDegree);
  const double scale = 1 + dice.either_way(wanted.zoom, kZoom);
  const double cosine = std::cos(angle) / scale;
  const double sine = std::sin(angle) / scale;
  return Warp{{cosine - sine * slant, -sine, sine + cosine * slant, cosine},
              {dice.either_way(wanted.shift, kShiftDown), dice.either_way(wanted.shift, kShiftRight)}};
}

// The crop `box` of an image, seen through a warp. What turns into view comes from around the crop.
Raster warped(const Raster& image, const Region& box, const Warp& warp, Fill fill, Interpolation interpolation) {
  const size_t rows = box.size() - 2;
  const size_t columns = rows + 1;
  const auto place = [=](int64_t y, int64_t x) {
    const double middle[] = {(box[rows].size() - 1) / 2.0, (box[columns].size() - 1) / 2.0};
    std::array<double, 2> result{};
    for (int i = 0; i < 2; ++i) {
      result[i] = warp.matrix[2 * i] * (y - middle[0]) + warp.matrix[2 * i + 1] * (x - middle[1]) + middle[i] +
                  warp.shift[i] * box[rows + i].size();
    }
    return result;
  };
  const auto reach = [=](Region region) {
    std::array<Range, 2> reached = {Range{INT64_MAX, INT64_MIN}, Range{INT64_MAX, INT64_MIN}};
    for (const int64_t y : {region[rows].begin, region[rows].end - 1}) {
      for (const int64_t x : {region[columns].begin, region[columns].end - 1}) {
        for (int i = 0; i < 2; ++i) {
          const auto at = static_cast<int64_t>(std::floor(place(y, x)[i]));
          reached[i] = {std::min(reached[i].begin, at - 1), std::max(reached[i].end, at + 3)};
        }
      }
    }
    std::ranges::copy(reached, region.begin() + rows);
    return region;
  };
  // The source is all that the warp reaches, with its corner as the origin.
  const Shape shape = with_channels(shape_of(box), image.channels());
  const Region reached = reach(whole(shape));
  const auto needs = [=](const Region& region) {
    Region result = reach(region);
    for (size_t axis : {rows, columns})
      result[axis] = {result[axis].begin - reached[axis].begin, result[axis].end - reached[axis].begin};
    return result;
  };
  Region surroundings = box;
  for (size_t axis : {rows, columns})
    surroundings[axis] = {box[axis].begin + reached[axis].begin, box[axis].begin + reached[axis].end};

  const auto compute = [=](const Region& region, const Region& part, const float* from, float* to) {
    const int64_t channels = part.back().size();
    const int64_t stride = part[columns].size() * channels;
    const float* const end = from + element_count(part);
    for (; from < end; from += part[rows].size() * stride) {
      for (int64_t y = region[rows].begin; y < region[rows].end; ++y) {
        for (int64_t x = region[columns].begin; x < region[columns].end; ++x) {
          auto [row, column] = place(y, x);
          if (interpolation == Interpolation::nearest)
            std::tie(row, column) = std::pair(std::round(row), std::round(column));
          const auto down = static_cast<float>(row - std::floor(row));
          const auto right = static_cast<float>(column - std::floor(column));
          const float* corner =
              from + (static_cast<int64_t>(std::floor(row)) - reached[rows].begin - part[rows].begin) * stride +
              (static_cast<int64_t>(std::floor(column)) - reached[columns].begin - part[columns].begin) * channels;
          for (const float* at = corner; at < corner + channels; ++at) {
            *to++ = std::lerp(std::lerp(at[0], at[channels], right),
                              std::lerp(at[stride], at[stride + channels], right), down);
          }
        }
      }
    }
  };
  return derived(window(image, surroundings, fill), shape, needs, compute);
}

// One drawn change of geometry, for an image and for whatever goes with it.
struct Pose {
  Shape padded_extent;  // The image's, or the crop's where that is larger.
  Region box;
  std::optional<Warp> warp;
  Fill fill = Fill::reflect;
  bool swaps_axes = false;
  std::vector<int> flips;

  Raster apply(const Raster& image, int64_t factor, Fill padding, Interpolation interpolation) const {
    Shape extent = padded_extent;
    Region part = box;
    for (size_t axis = 0; axis < part.size(); ++axis) {
      extent[axis] *= factor;
      part[axis] = {part[axis].begin * factor, part[axis].end * factor};
    }
    const Raster full = padded(image, extent, padding);
    return mirror(warp ? warped(full, part, *warp, fill, interpolation) : window(full, part));
  }

  Raster mirror(Raster image) const {
    if (swaps_axes) {
      std::vector<int> permutation(box.size() + 1);
      std::iota(permutation.begin(), permutation.end(), 0);
      std::swap(permutation[box.size() - 2], permutation[box.size() - 1]);
      image = transposed(image, permutation);
    }
    for (int axis : flips) image = flipped(image, axis);
    return image;
  }
};

Pose draw_geometry(const Shape& extent, const Augmentation& wanted, Dice dice) {
  const int axes = static_cast<int>(extent.size());
  Shape crop = wanted.crop.empty() ? extent : wanted.crop;
  if (crop.size() != axes || std::ranges::any_of(crop, [](int64_t side) { return side < 1; })) {
    fail("cannot crop {} from images of size {}. Give one positive size for each axis, height first.", to_string(crop),
         to_string(extent));
  }
  Pose geometry{.warp = draw_warp(wanted, dice), .fill = wanted.fill};
  if (axes < 2 && (geometry.warp || wanted.quarter_turns))
    fail("--augment can turn, shift, shear and zoom only images and volumes.");
  int64_t turns = wanted.quarter_turns ? dice.below(4, kTurn) : 0;
  // A whole image that is not square would change its shape, and so takes half turns alone.
  if (turns > 0 && wanted.crop.empty() && crop[axes - 2] != crop[axes - 1]) turns &= 2;
  geometry.swaps_axes = turns % 2 == 1;
  if (geometry.swaps_axes) std::swap(crop[axes - 2], crop[axes - 1]);
  for (int axis = 0; axis < axes; ++axis) {
    geometry.padded_extent.push_back(std::max(extent[axis], crop[axis]));
    const int64_t begin = dice.below(geometry.padded_extent[axis] - crop[axis] + 1, kCrop + axis);
    geometry.box.push_back({begin, begin + crop[axis]});
    const bool last = axis == axes - 1;
    const bool by_turn = last ? turns >= 2 : axis == axes - 2 && (turns == 1 || turns == 2);
    const bool by_flip = (last ? wanted.flip_columns : wanted.flip_rows) && dice.coin(kFlip + axis);
    if (by_turn != by_flip) geometry.flips.push_back(axis);
  }
  return geometry;
}

float rough_mean(const Raster& image) {
  Shape grid = image.extent();
  for (int64_t& side : grid) side = std::min<int64_t>(side, 32);
  const Tensor values = resized(image, grid, Interpolation::nearest).read();
  return static_cast<float>(std::reduce(values.floats().begin(), values.floats().end(), 0.0) / values.size());
}

Raster relit(const Raster& image, const Augmentation& wanted, Dice dice) {
  if (wanted.brightness == 0 && wanted.contrast == 0 && wanted.noise == 0) return image;
  const auto gain = static_cast<float>(1 + dice.either_way(wanted.contrast, kContrast));
  const auto offset = static_cast<float>(dice.either_way(wanted.brightness, kBrightness) +
                                         (gain == 1 ? 0 : (1 - gain) * rough_mean(image)));
  return {image.shape(), [=, noise = wanted.noise, key = subkey(dice.key, kNoise)](const Region& region, float* to) {
            image.read(region, to);
            for_each_run(region, image.shape(), [&](int64_t first, int64_t count) {
              for (int64_t i = first; i < first + count; ++i, ++to)
                *to = *to * gain + offset + (noise == 0 ? 0 : noise * gaussian(key, i));
            });
          }};
}

}  // namespace

float gaussian(uint64_t key, uint64_t counter) {
  return std::sqrt(-2 * std::log(1 - uniform(key, 2 * counter))) *
         std::cos(2 * std::numbers::pi_v<float> * uniform(key, 2 * counter + 1));
}

std::string_view Augmentation::help() {
  return "flip (hflip, vflip), rot90, rotate=15, shift=0.1, shear=10, zoom=0.2, brightness=0.1, contrast=0.2, "
         "noise=0.03, "
         "fill=reflect|nearest|wrap|constant; amounts may be left out";
}

Augmentation Augmentation::parse(std::string_view list) {
  Augmentation result;
  for (const std::string& entry : split_at(',', lower_case(list))) {
    const size_t equals = entry.find('=');
    const std::string name = entry.substr(0, equals);
    const std::string value = equals == std::string::npos ? "" : entry.substr(equals + 1);
    if (const auto* amount = std::ranges::find(kAmounts, name, &Amount::name); amount != std::end(kAmounts)) {
      const float given = value.empty() ? amount->usual : to_number<float>(value).value_or(-1);
      if (!(given >= 0 && given <= amount->most))
        fail("--augment {} takes a number from 0 to {}, not '{}'.", name, amount->most, value);
      result.*amount->field = given;
    } else if (name == "fill") {
      result.fill = parse_fill(value);
    } else if (entry == "flip" || entry == "hflip" || entry == "vflip") {
      result.flip_columns |= entry != "vflip";
      result.flip_rows |= entry != "hflip";
    } else if (entry == "rot90") {
      result.quarter_turns = true;
    } else if (entry != "none") {
      fail("--augment does not know '{}'. Choose from {}.", entry, help());
    }
  }
  return result;
}

Sample augmented(const Sample& sample, const Augmentation& augmentation, bool target_is_mask, uint64_t key) {
  const Shape extent = sample.input.extent();
  const Pose geometry = draw_geometry(extent, augmentation, {key});
  Sample result = sample;
  result.input = relit(geometry.apply(sample.input, 1, Fill::reflect, Interpolation::linear), augmentation, {key});

  const Shape target_extent = sample.target.extent();
  if (target_extent.size() != extent.size() || element_count(target_extent) == 1) return result;
  const int64_t factor = magnification(extent, target_extent);
  if (factor == 0) {
    if (geometry.warp || !augmentation.crop.empty()) {
      fail(
          "targets of size {} cannot be cropped or warped along with images of size {}. Give targets of the images' "
          "size.",
          to_string(target_extent), to_string(extent));
    }
    result.target = geometry.mirror(sample.target);
    if (sample.weight) result.weight = geometry.mirror(sample.weight);
    return result;
  }
  result.target = geometry.apply(sample.target, factor, Fill::constant,
                                 target_is_mask ? Interpolation::nearest : Interpolation::linear);
  if (sample.weight || geometry.padded_extent != extent || (geometry.warp && geometry.fill == Fill::constant)) {
    result.weight = geometry.apply(sample.weight_or_ones(), factor, Fill::constant, Interpolation::nearest);
  }
  return result;
}

}  // namespace ortrain::data
