#include "data/sampling/augment.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "data/raster/warp.h"
#include "data/sampling/lighting.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

struct Amount {
  std::string_view name;
  float Augmentation::* field;
  float usual;
  float most;
  bool Augmentation::* is_relative = nullptr;
};

constexpr Amount kAmounts[] = {
    {"rotate", &Augmentation::rotation, 15, 180},
    {"shift", &Augmentation::shift, 0.1F, 1},
    {"shear", &Augmentation::shear, 10, 60},
    {"zoom", &Augmentation::zoom, 0.2F, 0.9F},
    {"tilt", &Augmentation::tilt, 15, 180},
    {"elastic", &Augmentation::elastic, 0.03F, 0.08F},
    {"blur", &Augmentation::blur, 1, 32},
    {"hue", &Augmentation::hue, 0.05F, 0.5F},
    {"gamma", &Augmentation::gamma, 0.4F, 9},
    {"brightness", &Augmentation::brightness, 0.4F, 1e6F, &Augmentation::brightness_is_relative},
    {"contrast", &Augmentation::contrast, 0.2F, 1},
    {"noise", &Augmentation::noise, 0.1F, 1e6F, &Augmentation::noise_is_relative}};

Fill parse_fill(std::string_view name) {
  constexpr std::string_view kNames[] = {"reflect", "nearest", "wrap", "constant"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == std::end(kNames)) fail("--augment has no fill '{}'. Choose reflect, nearest, wrap or constant.", name);
  return static_cast<Fill>(found - kNames);
}

constexpr double kDegree = std::numbers::pi / 180;
constexpr Matrix kIdentity = {{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};

Matrix operator*(const Matrix& a, const Matrix& b) {
  Matrix product{};
  for (int i = 0; i < 27; ++i) product[i / 9][i % 3] += a[i / 9][i / 3 % 3] * b[i / 3 % 3][i % 3];
  return product;
}

// A turn of the depth towards another axis, in a volume whose slices are `thickness` pixels apart.
Matrix tilt_towards(int axis, double angle, double thickness) {
  Matrix turn = kIdentity;
  turn[0][0] = turn[axis][axis] = std::cos(angle);
  turn[0][axis] = -std::sin(angle) / thickness;
  turn[axis][0] = std::sin(angle) * thickness;
  return turn;
}

// One drawn change of geometry, for an image and for whatever goes with it.
class Motion {
 public:
  Motion(const Shape& extent, const Augmentation& wanted, Dice dice, const Circumstances& circumstances)
      : extent_(extent), axes_(static_cast<int>(extent.size())), fill_(wanted.fill), dice_(dice) {
    Shape crop = wanted.crop.empty() ? extent : wanted.crop;
    if (crop.size() != axes_ || std::ranges::any_of(crop, [](int64_t side) { return side < 1; })) {
      fail("cannot crop {} from images of size {}. Give one positive size for each axis, height first.",
           to_string(crop), to_string(extent));
    }
    warps_ = wanted.rotation + wanted.shear + wanted.zoom + wanted.shift + wanted.tilt + wanted.elastic > 0;
    if ((axes_ < 2 || axes_ > 3) && (warps_ || wanted.quarter_turns))
      fail("--augment can turn, shift, shear, zoom and deform only images and volumes.");
    if (axes_ < 3 && wanted.tilt > 0) fail("--augment tilt turns volumes out of their plane. For images, use rotate.");
    int64_t turns = wanted.quarter_turns ? dice.below(4, kTurn) : 0;
    // A whole image that is not square would change its shape, and so takes half turns alone.
    if (turns > 0 && wanted.crop.empty() && crop[axes_ - 2] != crop[axes_ - 1]) turns &= 2;
    swaps_axes_ = turns % 2 == 1;
    if (swaps_axes_) std::swap(crop[axes_ - 2], crop[axes_ - 1]);
    for (int axis = 0; axis < axes_; ++axis) {
      padded_extent_.push_back(std::max(extent[axis], crop[axis]));
      const int64_t begin = dice.below(padded_extent_[axis] - crop[axis] + 1, kCrop + axis);
      box_.push_back({begin, begin + crop[axis]});
      const bool last = axis == axes_ - 1;
      const bool by_turn = last ? turns >= 2 : axis == axes_ - 2 && (turns == 1 || turns == 2);
      const bool by_flip = (last ? wanted.flip_columns : wanted.flip_rows) && dice.coin(kFlip + axis);
      if (by_turn != by_flip) flips_.push_back(axis);
    }
    if (circumstances.steer) box_ = circumstances.steer(box_, padded_extent_);
    if (warps_) draw_warp(wanted, circumstances.spacing);
  }

  bool only_mirrors() const { return !warps_ && box_ == whole(extent_); }
  bool shows_nothing_somewhere() const { return padded_extent_ != extent_ || (warps_ && fill_ == Fill::constant); }

  // The image covers the same part of the world as the first, at any resolution.
  Raster apply(const Raster& image, Fill padding, Interpolation interpolation) const {
    Shape extent = padded_extent_;
    Region box = box_;
    bool is_on_its_grid = true;
    const auto scaled = [&](int axis, int64_t length) {
      is_on_its_grid &= length * image.shape()[axis] % extent_[axis] == 0;
      return ceil_div(length * image.shape()[axis], extent_[axis]);
    };
    for (int axis = 0; axis < axes_; ++axis) {
      extent[axis] = scaled(axis, extent[axis]);
      const int64_t begin = scaled(axis, box_[axis].begin);
      box[axis] = {begin, begin + scaled(axis, box_[axis].size())};
    }
    const Raster full = padded(image, extent, padding);
    if (!warps_ && (is_on_its_grid || axes_ < 2)) return mirror(box == whole(extent) ? full : held(window(full, box)));
    if (axes_ == 2 || leaves_plane_ || image.shape()[0] != extent_[0])
      return warped(full, warp_for(image, box, axes_), fill_, interpolation);
    const Raster slices = warped(window(full, {box[0]}), warp_for(image, box, 2), fill_, interpolation);
    return std::ranges::count(flips_, 0) > 0 ? flipped(slices, 0) : slices;
  }

  Raster mirror(const Raster& image) const {
    std::vector<int> permutation(axes_ + 1);
    std::iota(permutation.begin(), permutation.end(), 0);
    if (swaps_axes_) std::swap(permutation[axes_ - 2], permutation[axes_ - 1]);
    return reoriented(image, permutation, flips_);
  }

 private:
  void draw_warp(const Augmentation& wanted, const std::vector<double>& spacing) {
    const double angle = dice_.either_way(wanted.rotation, kAngle) * kDegree;
    const double slant = std::tan(dice_.either_way(wanted.shear, kShear) * kDegree);
    const double scale = 1 + dice_.either_way(wanted.zoom, kZoom);
    const double cosine = std::cos(angle) / scale;
    const double sine = std::sin(angle) / scale;
    matrix_ = {{{1, 0, 0}, {0, cosine - sine * slant, -sine}, {0, sine + cosine * slant, cosine}}};
    shift_ = {0, dice_.either_way(wanted.shift, kShiftDown), dice_.either_way(wanted.shift, kShiftRight)};
    elastic_ = wanted.elastic;
    leaves_plane_ = axes_ == 3 && (wanted.tilt > 0 || elastic_ > 0);
    if (wanted.tilt == 0) return;
    const auto thickness = [&](int axis) {
      return spacing.empty() || !(spacing[0] * spacing[axis] > 0) ? 1 : spacing[0] / spacing[axis];
    };
    matrix_ = tilt_towards(1, dice_.either_way(wanted.tilt, kTiltDown) * kDegree, thickness(1)) *
              tilt_towards(2, dice_.either_way(wanted.tilt, kTiltRight) * kDegree, thickness(2)) * matrix_;
  }

  // Over the last `count` axes, with the mirroring in it. `box` is the crop in the image's own pixels.
  Warp warp_for(const Raster& image, const Region& box, int count) const {
    const auto ratio = [&](int axis) {
      return static_cast<double>(image.shape()[axis]) / static_cast<double>(extent_[axis]);
    };
    const int first = axes_ - count;
    const int skipped = 3 - count;
    Warp warp{.key = subkey(dice_.key, kElastic)};
    for (int i = 0; i < count; ++i) {
      const int axis = first + i;
      const auto side = static_cast<double>(box_[axis].size());
      warp.centre[i] = (static_cast<double>(box_[axis].begin) + side * (0.5 + shift_[skipped + i])) * ratio(axis) - 0.5;
      warp.elastic[i] = side > 1 ? elastic_ * side * ratio(axis) : 0;
      // The result's axis i is this one of the crop.
      const int from = swaps_axes_ && i >= count - 2 ? 2 * count - 3 - i : i;
      warp.extent.push_back(box[first + from].size());
      const double step = (std::ranges::count(flips_, axis) > 0 ? -1 : 1) / ratio(first + from);
      for (int j = 0; j < count; ++j)
        warp.matrix[j][i] = matrix_[skipped + j][skipped + from] * step * ratio(first + j);
    }
    return warp;
  }

  Shape extent_;
  int axes_;
  Fill fill_;
  Dice dice_;
  Shape padded_extent_;  // The image's, or the crop's where that is larger.
  Region box_;
  bool swaps_axes_ = false;
  std::vector<int> flips_;
  bool warps_ = false;
  bool leaves_plane_ = false;
  // Along the depth, the rows and the columns: from the centre of the crop to the source, and in shares of the crop.
  Matrix matrix_ = kIdentity;
  std::array<double, 3> shift_{};
  double elastic_ = 0;
};

}  // namespace

std::string_view Augmentation::help() {
  return "flip (hflip, vflip), rot90, rotate=15, tilt=15, shift=0.1, shear=10, zoom=0.2, elastic=0.03, blur=1, "
         "hue=0.05, gamma=0.4, contrast=0.2, brightness, noise, fill=reflect|nearest|wrap|constant; amounts may be "
         "left out, and those of brightness and noise then follow the images' deviation";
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
      if (amount->is_relative != nullptr) result.*amount->is_relative = value.empty();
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

Sample augmented(const Sample& sample, const Augmentation& augmentation, bool target_is_mask, uint64_t key,
                 const Circumstances& circumstances) {
  const Shape extent = sample.input.extent();
  const Motion motion(extent, augmentation, {key}, circumstances);
  Sample result = sample;
  result.input = relit(motion.apply(sample.input, Fill::reflect, Interpolation::linear), augmentation,
                       circumstances.values, {key});
  for (Raster& input : result.further) {
    if (is_image_like(input, extent)) input = motion.apply(input, Fill::reflect, Interpolation::linear);
  }

  if (!is_image_like(sample.target, extent)) return result;
  if (magnification(extent, sample.target.extent()) == 0) {
    // It may have the size of a model's output that lacks a margin, and then covers less than the image.
    if (!motion.only_mirrors() || !augmentation.crop.empty()) {
      fail(
          "targets of size {} cannot be cropped or warped along with images of size {}. Give targets of the images' "
          "size.",
          to_string(sample.target.extent()), to_string(extent));
    }
    for (Raster* raster : {&result.target, &result.weight, &result.weight_map}) {
      if (*raster) *raster = motion.mirror(*raster);
    }
    return result;
  }
  result.target =
      motion.apply(sample.target, Fill::constant, target_is_mask ? Interpolation::nearest : Interpolation::linear);
  if (sample.weight || motion.shows_nothing_somewhere())
    result.weight = motion.apply(sample.weight_or_ones(), Fill::constant, Interpolation::nearest);
  if (sample.weight_map) result.weight_map = motion.apply(sample.weight_map, Fill::constant, Interpolation::linear);
  return result;
}

Dataset with_noise_of(const Dataset& training, const Augmentation& augmentation, const Dataset& validation) {
  constexpr uint64_t kValidationNoise = 0xda7a3;
  // Copies and arrays have no name in common, but their values are the same.
  const Moments& targets = validation.survey().targets;
  const Moments images = all_of(validation.survey().values);
  const bool are_the_images = targets.low == images.low && targets.high == images.high &&
                              std::abs(targets.mean() - images.mean()) <= 1e-9 * images.deviation();
  if (augmentation.noise == 0 || validation.task() != Task::values || !are_the_images) return validation;
  const Augmentation noise{.noise = augmentation.noise, .noise_is_relative = augmentation.noise_is_relative};
  return validation.with_inputs([noise, values = training.survey().normalised](int64_t number, const Raster& input) {
    return relit(input, noise, values, {subkey(kValidationNoise, number)});
  });
}

}  // namespace ortrain::data
