#include "training/report/case_scores.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/error.h"

namespace ortrain {
namespace {

using Mask = std::vector<bool>;
using Field = std::vector<double>;

constexpr double kFar = 1e30;

// Changes each line of the field along an axis, as a packed copy.
void for_each_line(Field& field, const Shape& extent, size_t axis, const std::function<void(Field&)>& change) {
  const int64_t stride = packed_strides(extent)[axis];
  Field line(extent[axis]);
  for (int64_t block = 0; block < std::ssize(field); block += stride * extent[axis]) {
    for (int64_t first = block; first < block + stride; ++first) {
      for (int64_t i = 0; i < extent[axis]; ++i) line[i] = field[first + i * stride];
      change(line);
      for (int64_t i = 0; i < extent[axis]; ++i) field[first + i * stride] = line[i];
    }
  }
}

// The pixels of the mask that lie at the border, or share a face with one outside it.
Mask edge_of(const Mask& mask, const Shape& extent) {
  const Shape strides = packed_strides(extent);
  Mask edge(mask.size());
  for (int64_t at = 0; at < std::ssize(mask); ++at) {
    for (size_t axis = 0; mask[at] && !edge[at] && axis < extent.size(); ++axis) {
      const int64_t position = at / strides[axis] % extent[axis];
      edge[at] =
          position == 0 || position + 1 == extent[axis] || !mask[at - strides[axis]] || !mask[at + strides[axis]];
    }
  }
  return edge;
}

// Each element becomes the least of line[j] + (step * (i - j))^2: the lower envelope of parabolas.
void spread(Field& line, double step) {
  struct Parabola {
    double place, height, lowest_from;
  };
  std::vector<Parabola> envelope;
  for (size_t i = 0; i < line.size(); ++i) {
    if (line[i] >= kFar) continue;
    Parabola next{step * i, line[i], -kFar};
    for (; !envelope.empty(); envelope.pop_back()) {
      const Parabola& last = envelope.back();
      next.lowest_from = (next.place + last.place) / 2 + (next.height - last.height) / (2 * (next.place - last.place));
      if (next.lowest_from > last.lowest_from) break;
    }
    envelope.push_back(next);
  }
  for (size_t i = 0, k = 0; i < line.size() && !envelope.empty(); ++i) {
    while (k + 1 < envelope.size() && envelope[k + 1].lowest_from < step * i) ++k;
    line[i] = envelope[k].height + std::pow(step * i - envelope[k].place, 2);
  }
}

// The 95th percentile of the distances from one edge's pixels to the other edge.
double directed_distance(const Mask& from, const Mask& to, const Shape& extent, const std::vector<double>& spacing) {
  Field squares(to.size());
  for (size_t at = 0; at < to.size(); ++at) squares[at] = to[at] ? 0 : kFar;
  for (size_t axis = 0; axis < extent.size(); ++axis)
    for_each_line(squares, extent, axis, [&](Field& line) { spread(line, spacing[axis]); });
  Field distances;
  for (size_t at = 0; at < from.size(); ++at) {
    if (from[at]) distances.push_back(std::sqrt(squares[at]));
  }
  std::ranges::sort(distances);
  const double rank = 0.95 * (distances.size() - 1.0);
  const auto below = static_cast<size_t>(rank);
  return std::lerp(distances[below], distances[std::min(below + 1, distances.size() - 1)], rank - below);
}

// Nothing for a class that neither mask holds.
std::vector<Measure> class_scores(const Mask& found, const Mask& truth, const Shape& extent,
                                  const std::vector<double>& spacing) {
  const double predicted = std::count(found.begin(), found.end(), true);
  const double actual = std::count(truth.begin(), truth.end(), true);
  if (predicted + actual == 0) return {};
  const double hits = std::inner_product(found.begin(), found.end(), truth.begin(), 0.0);
  // A class that one of them lacks is as far off as anything in the image can be.
  double distance = 0;
  for (size_t axis = 0; axis < extent.size(); ++axis) distance = std::hypot(distance, extent[axis] * spacing[axis]);
  if (predicted > 0 && actual > 0) {
    const Mask one = edge_of(found, extent);
    const Mask other = edge_of(truth, extent);
    distance = std::max(directed_distance(one, other, extent, spacing), directed_distance(other, one, extent, spacing));
  }
  return {{"dice", 2 * hits / (predicted + actual)},
          {"iou", hits / (predicted + actual - hits)},
          {"precision", hits / std::max(predicted, 1.0)},
          {"recall", hits / std::max(actual, 1.0)},
          {"hd95", distance}};
}

Shape extent_of(const ScoredCase& one) { return {one.target.shape().begin(), one.target.shape().end() - 1}; }
bool counts(const ScoredCase& one, int64_t pixel) { return one.counted.size() == 0 || one.counted.floats()[pixel] > 0; }

constexpr int64_t kWindow = 7;

// Each element becomes the mean of the window that begins at it, where that lies inside.
Field window_means(Field field, const Shape& extent) {
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    for_each_line(field, extent, axis, [](Field& line) {
      for (auto first = line.begin(); line.end() - first >= kWindow; ++first)
        *first = std::accumulate(first, first + kWindow, 0.0) / kWindow;
    });
  }
  return field;
}

// With a uniform window and sample variances. Windows in which a position does not count are left out.
std::optional<double> structural_similarity(const ScoredCase& one, double peak) {
  const Shape extent = extent_of(one);
  if (std::ranges::min(extent) < kWindow) return std::nullopt;
  const Shape strides = packed_strides(extent);
  const int64_t pixels = element_count(extent);
  const int64_t channels = one.target.shape().back();
  const double area = std::pow(kWindow, extent.size());
  double sum = 0;
  double windows = 0;
  for (int64_t c = 0; c < channels; ++c) {
    const auto means = [&](const std::function<double(double, double, int64_t)>& of) {
      Field field(pixels);
      for (int64_t at = 0; at < pixels; ++at)
        field[at] = of(one.prediction.floats()[at * channels + c], one.target.floats()[at * channels + c], at);
      return window_means(std::move(field), extent);
    };
    const Field x = means([](double a, double, int64_t) { return a; });
    const Field y = means([](double, double b, int64_t) { return b; });
    const Field squares = means([](double a, double b, int64_t) { return a * a + b * b; });
    const Field products = means([](double a, double b, int64_t) { return a * b; });
    const Field gaps = means([&](double, double, int64_t at) { return counts(one, at) ? 0 : 1; });
    for (int64_t at = 0; at < pixels; ++at) {
      bool is_whole = gaps[at] == 0;
      for (size_t axis = 0; axis < extent.size(); ++axis)
        is_whole &= at / strides[axis] % extent[axis] + kWindow <= extent[axis];
      if (!is_whole) continue;
      const double levels = x[at] * x[at] + y[at] * y[at];
      const double variances = (squares[at] - levels) * area / (area - 1);
      const double covariance = (products[at] - x[at] * y[at]) * area / (area - 1);
      const double first = std::pow(0.01 * peak, 2);
      const double second = std::pow(0.03 * peak, 2);
      sum += (2 * x[at] * y[at] + first) * (2 * covariance + second) / ((levels + first) * (variances + second));
      ++windows;
    }
  }
  return windows > 0 ? std::optional(sum / windows) : std::nullopt;
}

}  // namespace

std::vector<Measure> mask_scores(const ScoredCase& one, bool excludes, const std::vector<std::string>& class_names) {
  const Shape extent = extent_of(one);
  const int64_t pixels = element_count(extent);
  const int64_t channels = one.target.shape().back();
  const std::vector<double> spacing = one.spacing.empty() ? std::vector<double>(extent.size(), 1) : one.spacing;
  std::vector<Measure> means = {{"dice", 1}, {"iou", 1}, {"precision", 1}, {"recall", 1}, {"hd95", 0}};
  std::vector<Measure> by_class;
  int occurring = 0;
  for (int64_t c = excludes ? 1 : 0; c < channels; ++c) {
    Mask found(pixels);
    Mask truth(pixels);
    for (int64_t at = 0; at < pixels; ++at) {
      if (!counts(one, at)) continue;
      const std::span<const float> pixel = one.prediction.floats().subspan(at * channels, channels);
      found[at] = excludes ? std::ranges::max_element(pixel) - pixel.begin() == c : pixel[c] > 0.5F;
      truth[at] = one.target.floats()[at * channels + c] >= 0.5F;
    }
    const std::vector<Measure> scores = class_scores(found, truth, extent, spacing);
    occurring += scores.empty() ? 0 : 1;
    for (size_t i = 0; i < scores.size(); ++i) {
      means[i].value += (scores[i].value - means[i].value) / occurring;
      if (channels > (excludes ? 2 : 1)) by_class.push_back({scores[i].name + "/" + class_names[c], scores[i].value});
    }
  }
  means.insert(means.end(), by_class.begin(), by_class.end());
  return means;
}

std::vector<Measure> picture_scores(const ScoredCase& one) {
  const int64_t channels = one.target.shape().back();
  double low = kFar;
  double high = -kFar;
  double squares = 0;
  double count = 0;
  for (int64_t at = 0; at < one.target.size(); ++at) {
    if (!counts(one, at / channels)) continue;
    const double target = one.target.floats()[at];
    low = std::min(low, target);
    high = std::max(high, target);
    squares += std::pow(one.prediction.floats()[at] - target, 2);
    ++count;
  }
  if (count == 0) return {};
  std::vector<Measure> scores = {{"psnr", peak_signal_to_noise(squares / count, high - low)}};
  if (const auto similarity = structural_similarity(one, high > low ? high - low : 1))
    scores.push_back({"ssim", *similarity});
  return scores;
}

std::string cases_csv(const std::vector<std::pair<std::string, std::vector<Measure>>>& cases) {
  std::vector<TableRow> rows;
  for (const auto& [name, measures] : cases) {
    // A spreadsheet would take it for a formula.
    const bool is_like_a_formula = name.find_first_of("=+-@\t\r") == 0;
    rows.push_back({csv_field(is_like_a_formula ? "./" + name : name), measures});
  }
  return csv_table("case", rows);
}

}  // namespace ortrain
