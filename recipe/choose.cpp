#include "recipe/choose.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/error.h"
#include "runtime/units.h"
#include "training/report/measures.h"

namespace ortrain {
namespace {

// Ever dearer steps. A patch has as many pixels as a square or a cube of that side.
struct Rung {
  int64_t filters;
  int64_t side;
  int64_t batch;
};

constexpr Rung kImageRungs[] = {{8, 64, 4},   {8, 96, 4},   {16, 96, 4},  {16, 128, 4},  {16, 192, 4},  {24, 192, 4},
                                {32, 256, 4}, {32, 256, 8}, {32, 384, 8}, {32, 512, 16}, {32, 512, 48}, {48, 512, 96}};
constexpr Rung kVolumeRungs[] = {{8, 32, 1},  {8, 48, 1},   {16, 48, 1},  {24, 48, 1},  {24, 64, 1},  {32, 64, 2},
                                 {32, 96, 2}, {32, 128, 2}, {32, 128, 4}, {32, 160, 8}, {48, 160, 16}};

// The cases as the network will see them.
struct CaseGrid {
  std::vector<double> spacing;  // For each of its axes.
  bool resamples = false;
  Shape typical;
  int64_t largest_pixels = 0;
  double pixels = 0;  // Of all cases.
  int64_t samples = 0;

  size_t axes() const { return typical.size(); }
};

double median_of(const data::Survey& survey, const std::function<double(const data::Survey::Case&)>& of) {
  std::vector<double> values;
  for (const data::Survey::Case& one : survey.cases) values.push_back(of(one));
  return median(values);
}

// Slices that are few, or far apart, tell little about each other. Where no spacing is known, the shape hints at it.
bool is_volumes(const data::Survey& survey, bool has_spacing) {
  const auto typical = [&](size_t axis) {
    return median_of(survey, [&](const auto& one) { return one.extent[axis]; });
  };
  if (typical(0) < 8) return false;
  if (!has_spacing) return 8 * typical(0) >= std::min(typical(1), typical(2));
  return median_of(survey, [](const auto& one) { return one.spacing[0] / one.spacing[2]; }) <= 10;
}

CaseGrid grid_of(const data::Survey& survey) {
  constexpr double kAlike = 0.05;
  const bool has_spacing = std::ranges::all_of(survey.cases, [](const auto& one) { return one.spacing.size() == 3; });
  const size_t first = is_volumes(survey, has_spacing) ? 0 : 1;
  CaseGrid grid;
  for (size_t axis = first; axis < 3; ++axis) {
    const double usual = has_spacing ? median_of(survey, [&](const auto& one) { return one.spacing[axis]; }) : 1;
    grid.spacing.push_back(usual);
    grid.resamples |= has_spacing && std::ranges::any_of(survey.cases, [&](const auto& one) {
                        return std::abs(one.spacing[axis] / usual - 1) > kAlike;
                      });
  }
  const auto side = [&](const data::Survey::Case& one, size_t axis) {
    return one.extent[axis] * (grid.resamples ? one.spacing[axis] / grid.spacing[axis - first] : 1);
  };
  for (size_t axis = first; axis < 3; ++axis)
    grid.typical.push_back(
        std::max(std::lround(median_of(survey, [&](const auto& one) { return side(one, axis); })), 1L));
  for (const data::Survey::Case& one : survey.cases) {
    const int64_t samples = first == 0 ? 1 : one.extent[0];
    const double pixels = (first == 0 ? side(one, 0) : 1) * side(one, 1) * side(one, 2);
    grid.largest_pixels = std::max<int64_t>(grid.largest_pixels, std::llround(pixels));
    grid.pixels += pixels * samples;
    grid.samples += samples;
  }
  return grid;
}

// Shortens the axis that is longest in the world, again and again.
Shape patch_within(const CaseGrid& grid, int64_t pixels) {
  Shape patch = grid.typical;
  for (int64_t& side : patch) side = std::min(side, pixels);
  while (std::accumulate(patch.begin(), patch.end(), 1.0, std::multiplies()) > pixels) {
    size_t longest = 0;
    for (size_t axis = 1; axis < patch.size(); ++axis) {
      const auto length = [&](size_t any) { return patch[any] > 8 ? patch[any] * grid.spacing[any] : 0; };
      if (length(axis) > length(longest)) longest = axis;
    }
    patch[longest] -= std::max<int64_t>(patch[longest] / 32, 1);
  }
  return patch;
}

// An axis is halved while it has 16 pixels. One that is twice as coarse as the finest waits for that, and until then
// the kernels are flat along it.
void shape_levels(UNetOptions& network, Shape size, std::vector<double> spacing) {
  const int deepest = size.size() == 2 ? 5 : 4;
  for (network.depth = 0;; ++network.depth) {
    const double finest = std::ranges::min(spacing);
    Shape strides;
    Shape& kernel = network.kernels.emplace_back();
    for (size_t axis = 0; axis < size.size(); ++axis) {
      kernel.push_back(spacing[axis] < 2 * finest || network.depth >= 2 ? 3 : 1);
      strides.push_back(spacing[axis] < 2 * finest && size[axis] >= 16 ? 2 : 1);
      size[axis] /= strides.back();
      spacing[axis] *= strides.back();
    }
    if (network.depth == deepest || element_count(strides) == 1) return;
    network.strides.push_back(strides);
  }
}

struct Design {
  Trial trial;
  bool crops = false;
  double step_seconds = 0;
};

Design design_on(const Rung& rung, const CaseGrid& grid, const DataTraits& data) {
  const auto pixels = static_cast<int64_t>(std::pow(rung.side, grid.axes()));
  Design design{.crops = element_count(grid.typical) > pixels || grid.largest_pixels > 3 * pixels};
  Trial& trial = design.trial;
  trial.size = design.crops ? patch_within(grid, pixels) : grid.typical;
  trial.batch = design.crops ? rung.batch : std::min(rung.batch, grid.samples);
  // Statistics of a few volumes are too unsteady to be stored, and a picture's own level must reach its output.
  const bool by_instance = grid.axes() == 3 && data.task != data::Task::values;
  trial.network = {
      .channels = std::ssize(data.survey.values),
      .classes = data.outputs,
      .filters = rung.filters,
      .dimensions = static_cast<int>(grid.axes()),
      .normalization = by_instance ? UNetOptions::Normalization::instance : UNetOptions::Normalization::batch};
  shape_levels(trial.network, trial.size, grid.spacing);
  for (size_t axis = 0; axis < grid.axes(); ++axis) {
    int64_t multiple = 1;
    for (const Shape& strides : trial.network.strides) multiple *= strides[axis];
    trial.size[axis] = round_up(design.crops ? trial.size[axis] - multiple / 2 : trial.size[axis], multiple);
  }
  return design;
}

class Chooser {
 public:
  Chooser(const DataTraits& data, double minutes) : data_(data), grid_(grid_of(data.survey)), minutes_(minutes) {}

  Choice choose(const std::function<std::optional<double>(const Trial&)>& step_seconds) && {
    climb(step_seconds);
    describe_network();
    choose_preparation();
    choose_sampling();
    choose_augmentation();
    choose_descent();
    choose_validation();
    return std::move(choice_);
  }

 private:
  void set(const std::string& name, std::string word, const std::string& reason = "") {
    choice_.settings[name] = {std::move(word)};
    if (!reason.empty()) choice_.reasons[name] = reason;
  }

  // The rest of the time goes into reading, planning, validating and saving.
  int64_t steps_of(double seconds) const { return std::max<int64_t>(std::llround(0.92 * 60 * minutes_ / seconds), 1); }
  double passes() const {
    return 1.0 * steps_ * design_.trial.batch * element_count(design_.trial.size) / grid_.pixels;
  }

  // More time is spent on more steps and on a larger step in equal parts.
  void climb(const std::function<std::optional<double>(const Trial&)>& step_seconds) {
    const double least_steps = 700 * std::sqrt(minutes_);
    for (const Rung& rung :
         grid_.axes() == 2 ? std::span<const Rung>(kImageRungs) : std::span<const Rung>(kVolumeRungs)) {
      Design design = design_on(rung, grid_, data_);
      const std::optional<double> seconds = step_seconds(design.trial);
      if (!seconds || (steps_ > 0 && steps_of(*seconds) < least_steps)) break;
      design.step_seconds = *seconds;
      design_ = design;
      steps_ = steps_of(*seconds);
    }
    if (steps_ == 0) fail("not even the smallest network fits these devices. Give more --memory.");
    choice_.network = design_.trial.network;
  }

  void describe_network() {
    const UNetOptions& network = choice_.network;
    std::vector<std::string> strides;
    for (const Shape& level : network.strides) strides.push_back(print_size(level));
    choice_.reasons["model"] = text(
        "A {}-D U-Net for cases of about {}, with strides {} down to about 8 pixels. {} filters are the most that "
        "leave "
        "time for enough steps.",
        network.dimensions, print_size(grid_.typical), strides.empty() ? "none" : listing(strides), network.filters);
  }

  void choose_preparation() {
    if (grid_.resamples) {
      const std::vector<float> spacing(grid_.spacing.begin(), grid_.spacing.end());
      set("spacing", print_value(spacing), "The cases' pixels differ in size, and this is their median.");
    }
    const std::vector<data::Moments>& channels = data_.survey.values;
    const bool is_colour = channels.size() == 3 && data::all_of(channels).high <= 1;
    const char* reason = data_.has_absolute_values          ? "CT's values mean the same in every scan"
                         : data_.task == data::Task::values ? "The targets follow the images' own level"
                         : is_colour                        ? "Colours mean the same in every picture"
                         : data_.survey.cases.size() == 1   ? "There is one scene"
                                                            : nullptr;
    if (reason == nullptr)
      return set("normalize", "zscore", "Brightness has no fixed meaning here, so each image is brought to one scale.");
    std::vector<float> means;
    std::vector<float> deviations;
    for (const data::Moments& channel : channels) {
      means.push_back(channel.mean());
      deviations.push_back(channel.deviation() > 0 ? channel.deviation() : 1);
    }
    set("mean", print_value(means), text("{}, so the whole set's mean and deviation serve for all.", reason));
    set("std", print_value(deviations));
  }

  void choose_sampling() {
    constexpr double kRare = 0.05;
    set("batch", print_value(design_.trial.batch),
        design_.crops ? "What the time allows."
                      : "What the time allows. The cases are small enough to be taken whole.");
    if (!design_.crops) return;
    set("crop", print_size(design_.trial.size),
        "As large as the time allows, and about as long on every axis in the world.");
    set("steps-per-epoch", print_value(ceil_div(steps_, 20)),
        "Crops never use the data up, so the run reports 20 times.");
    const std::vector<double>& shares = data_.survey.class_shares;
    if (data_.task != data::Task::classes || shares.size() < 2) return;
    const double rarest = *std::min_element(shares.begin() + 1, shares.end());
    if (rarest < kRare)
      set("foreground", "0.33",
          text("A class has only {:.2g}% of the pixels, and random crops would miss it.", 100 * rarest));
  }

  // Changed samples are harder to learn, and pay only once the plain ones would be learnt by heart.
  void choose_augmentation() {
    constexpr double kPassesBeforeItPays = 15;
    if (passes() < kPassesBeforeItPays) {
      return set("augment", "none",
                 text("Each pixel is seen only {:.2g} times, too seldom to be learnt by heart.", passes()));
    }
    const bool may_mirror = data_.task == data::Task::values || data_.outputs == 1;
    set("augment",
        data_.task == data::Task::values ? "flip" : text("{}rotate=10,zoom=0.1,contrast", may_mirror ? "flip," : ""),
        text("Each pixel is seen {:.0f} times.{}", passes(),
             may_mirror ? "" : " Add flip if no two classes differ only by their side."));
  }

  void choose_descent() {
    if (data_.task == data::Task::values) {
      set("loss", "mse", "The targets are values, and this gives the best PSNR.");
    } else {
      set("loss", data_.task == data::Task::classes && data_.outputs > 1 ? "ce+dice" : "bce+dice",
          "Cross-entropy learns steadily, and Dice makes small classes count as much as large ones.");
    }
    set("steps", print_value(steps_),
        text("A step took {} here, and --minutes was {:g}.", format_duration(design_.step_seconds), minutes_));
    set("optimizer", "adamw", "It gets furthest in a short run.");
    set("lr",
        text("{:.2g}", std::clamp(0.005 * std::sqrt(2000.0 * 16 / steps_ / choice_.network.filters), 0.001, 0.008)),
        "Lower for wider networks and longer runs.");
    set("schedule", "cosine", "The rate falls to nothing just as the time is up.");
    set("warmup", print_value(std::min<int64_t>(steps_ / 40, 500)), "Until Adam has learnt the gradients' sizes.");
  }

  void choose_validation() {
    constexpr int64_t kFewestGroups = 5;
    constexpr double kMostHeldOut = 8;
    if (data_.groups < kFewestGroups) return;
    set("val-split", text("{:.2g}", std::min(0.2, kMostHeldOut / data_.groups)),
        "A few cases to watch the run by. With none, all are trained on.");
    const int64_t epochs = design_.crops ? 20 : ceil_div(steps_ * design_.trial.batch, grid_.samples);
    set("val-every", print_value(ceil_div(epochs, 4)), "Four times, so that validating takes little of the time.");
  }

  const DataTraits& data_;
  CaseGrid grid_;
  double minutes_;
  Design design_;
  int64_t steps_ = 0;
  Choice choice_;
};

}  // namespace

Choice choose_recipe(const DataTraits& data, double minutes,
                     const std::function<std::optional<double>(const Trial&)>& step_seconds) {
  return Chooser(data, minutes).choose(step_seconds);
}

}  // namespace ortrain
