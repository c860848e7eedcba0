#include "training/step/metrics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/convolution.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr const char* kSamples = "samples";
constexpr const char* kPositions = "positions";
constexpr const char* kHits = "hits";
constexpr const char* kPredicted = "predicted";
constexpr const char* kActual = "actual";
constexpr const char* kSoftCommon = "soft common";
constexpr const char* kSoftBoth = "soft both";
constexpr const char* kExclusive = "exclusive";
constexpr const char* kSquaredError = "squared error";
constexpr const char* kConfusion = "confusion";
constexpr const char* kErrorPositions = "positions of the error";
// These two are the greatest so far, and no sums.
constexpr const char* kHighest = "highest target";
constexpr const char* kLowest = "highest negative of a target";
constexpr std::string_view kNumerator = "loss numerator ";
constexpr int64_t kMostConfusedClasses = 24;

std::string denominator_of(std::string_view term, bool is_smoothed) {
  return text("loss denominator {}{}", term, is_smoothed ? ", less 1" : "");
}

double share(double part, double whole) { return whole > 0 ? part / whole : 1; }

// 1 where a channel's class is predicted.
ValueId decisions(Graph& graph, const Prediction& prediction) {
  if (!prediction.excludes) return map(graph, {prediction.logits}, [](Scalars x) { return 0 < x[0]; });
  const Shape shape = graph.shape(prediction.logits);
  const std::vector<int> classes = {static_cast<int>(shape.size()) - 1};
  Tensor count_up({shape.back()});
  std::iota(count_up.floats().begin(), count_up.floats().end(), 0.0F);
  const ValueId numbers = graph.add_constant(std::move(count_up));
  // Of tied classes the first wins.
  const ValueId greatest = reduce(graph, prediction.logits, Combiner::max, classes);
  const ValueId candidates = map(graph, {prediction.logits, greatest, numbers}, [&](Scalars x) {
    return equal(x[0], x[1]).select(x[2], x[2].constant(shape.back()));
  });
  return map(graph, {reduce(graph, candidates, Combiner::min, classes), numbers},
             [](Scalars x) { return equal(x[0], x[1]); });
}

}  // namespace

void output_loss(Graph& graph, const BatchLoss& loss, const Target& target) {
  graph.outputs.push_back({kLossOutput, loss.value});
  graph.outputs.push_back({kPositions, count_positions(graph, target)});
  for (size_t i = 0; i < loss.fractions.size(); ++i) {
    const Fraction& fraction = loss.fractions[i];
    graph.outputs.push_back({text("{}{}", kNumerator, i), fraction.numerator});
    graph.outputs.push_back({denominator_of(text("{}", i), fraction.is_smoothed), fraction.denominator});
  }
}

void output_class_sums(Graph& graph, const Prediction& prediction, const Target& target, Detail detail) {
  const std::vector<ValueId> hard = {decisions(graph, prediction), target.values};
  const std::vector<ValueId> soft = {probabilities(graph, prediction), target.values};
  const auto output = [&](const std::string& name, const std::vector<ValueId>& pair, Scalar (*formula)(Scalars)) {
    graph.outputs.push_back({name, sum_by_class(graph, target, pair, formula, detail == Detail::cases)});
  };
  output(kHits, hard, [](Scalars x) { return x[0] * (0.5 <= x[1]); });
  output(kPredicted, {hard[0]}, [](Scalars x) { return x[0]; });
  output(kActual, {hard[1]}, [](Scalars x) { return 0.5 <= x[0]; });
  output(kSoftCommon, soft, [](Scalars x) { return x[0] * x[1]; });
  output(kSoftBoth, soft, [](Scalars x) { return x[0] + x[1]; });
  if (!prediction.excludes) return;
  graph.outputs.push_back({kExclusive, fill(graph, {}, 1)});
  const Shape shape = graph.shape(target.values);
  if (detail != Detail::cases || shape.back() > kMostConfusedClasses) return;
  // The sum over all positions of each pair of channels is what a pointwise weight's gradient is.
  const ValueId truth = target.counted == kNoValue ? target.values : multiply(graph, target.values, target.counted);
  const ValueId pairs = graph.add(ConvolutionWeightGradient(Window(shape.size() - 2), 1), {hard[0], truth});
  graph.outputs.push_back({kConfusion, reshape(graph, pairs, {shape.back() * shape.back()})});
}

void output_squared_error(Graph& graph, const Prediction& prediction, const Target& target, Detail detail) {
  const Shape shape = graph.shape(target.values);
  const auto output_sum = [&](const char* name, const std::function<Scalar(Scalars)>& formula) {
    const ValueId sums =
        sum_by_class(graph, target, {prediction.values, target.values}, formula, detail == Detail::cases);
    graph.outputs.push_back({name, mean(graph, sums, {static_cast<int>(shape.size()) - 1})});
  };
  output_sum(kSquaredError, [](Scalars x) { return (x[0] - x[1]) * (x[0] - x[1]); });
  if (detail == Detail::cases) output_sum(kErrorPositions, [](Scalars x) { return equal(x[1], x[1]); });

  std::vector<int> axes(shape.size() - (detail == Detail::cases ? 1 : 0));
  std::iota(axes.begin(), axes.end(), detail == Detail::cases ? 1 : 0);
  std::vector<ValueId> inputs = {target.values};
  if (target.counted != kNoValue) inputs.push_back(target.counted);
  for (const auto& [name, sign] : {std::pair(kHighest, 1), std::pair(kLowest, -1)}) {
    const ValueId values = map(graph, inputs, [sign = sign](Scalars x) {
      return x.size() == 1 ? x[0] * sign
                           : x[1].select(x[0] * sign, x[0].constant(std::numeric_limits<float>::lowest()));
    });
    graph.outputs.push_back({name, reduce(graph, values, Combiner::max, axes)});
  }
}

double peak_signal_to_noise(double mean_squared_error, double range) {
  constexpr double kLeastError = 0x1p-48;  // A perfect result is as good as float32 can tell.
  return -10 * std::log10(std::max(mean_squared_error / (range > 0 ? range * range : 1), kLeastError));
}

double Scores::headline() const { return overall ? foreground.value_or(*overall).dice : psnr.value_or(-loss); }

void Tally::add(const NamedTensors& outputs, int64_t samples) {
  for (const auto& [name, values] : outputs) {
    if (name != kLossOutput) add(name, values);
  }
  add(kSamples, Tensor::filled({}, samples, DType::f64));
}

Tally Tally::of_sample(const NamedTensors& outputs, int64_t index) {
  Tally tally;
  for (const auto& [name, values] : outputs) {
    if (name == kLossOutput || name == kConfusion || name.starts_with("loss ")) continue;
    Region part = whole(values.shape());
    if (!part.empty()) part.front() = {index, index + 1};
    tally.add(name, values.cropped(part));
  }
  return tally;
}

// Sums are kept for each element of the last axis.
void Tally::add(const std::string& name, const Tensor& values) {
  const int64_t width = values.shape().empty() ? 1 : values.shape().back();
  const bool is_extreme = name == kHighest || name == kLowest;
  Tensor& sums =
      sums_.try_emplace(name, Tensor::filled({width}, is_extreme ? values.at(0) : 0, DType::f64)).first->second;
  for (int64_t i = 0; i < values.size(); ++i) {
    const double before = sums.at(i % width);
    sums.set(i % width, is_extreme ? std::max(before, values.at(i)) : before + values.at(i));
  }
}

void Tally::add(const Tally& other) {
  for (const auto& [name, sums] : other.sums_) add(name, sums);
}

bool Tally::is_empty() const { return sum(kPositions) == 0; }

double Tally::sum(const std::string& name, int64_t index) const {
  const auto found = sums_.find(name);
  return found == sums_.end() ? 0 : found->second.at(index);
}

double Tally::loss() const {
  double loss = 0;
  for (const auto& [name, numerators] : sums_) {
    if (!name.starts_with(kNumerator)) continue;
    const std::string_view term = std::string_view(name).substr(kNumerator.size());
    const bool is_smoothed = sums_.contains(denominator_of(term, true));
    for (int64_t i = 0; i < numerators.size(); ++i) {
      const double denominator = sum(denominator_of(term, is_smoothed), i) + (is_smoothed ? 1 : 0);
      if (denominator > 0) loss += numerators.at(i) / denominator;
    }
  }
  return loss;
}

Scores Tally::scores() const {
  Scores scores{.samples = std::llround(sum(kSamples))};
  const double positions = sum(kPositions);
  if (positions == 0) return scores;
  scores.loss = loss();
  if (sums_.contains(kSquaredError)) {
    const double count = sums_.contains(kErrorPositions) ? std::max(sum(kErrorPositions), 1.0) : positions;
    scores.psnr = peak_signal_to_noise(sum(kSquaredError) / count, sum(kHighest) + sum(kLowest));
  }
  if (sums_.contains(kHits)) score_classes(scores);
  return scores;
}

void Tally::score_classes(Scores& scores) const {
  const double positions = sum(kPositions);
  const int64_t channels = sums_.at(kHits).size();
  const bool excludes = sum(kExclusive) > 0;
  double accuracy = 0;
  std::vector<int64_t> occurring;
  scores.constant_predictions = true;
  for (int64_t c = 0; c < channels; ++c) {
    const double hits = sum(kHits, c);
    const double predicted = sum(kPredicted, c);
    const double both = predicted + sum(kActual, c);
    scores.classes.push_back({.iou = share(hits, both - hits),
                              .dice = share(2 * hits, both),
                              .soft_iou = share(sum(kSoftCommon, c), sum(kSoftBoth, c) - sum(kSoftCommon, c)),
                              .accuracy = 1 - (both - 2 * hits) / positions});
    if (predicted > 0 && predicted < positions) scores.constant_predictions = false;
    accuracy += excludes ? hits / positions : scores.classes.back().accuracy / channels;
    if (both > 0) occurring.push_back(c);
    if (!sums_.contains(kConfusion)) continue;
    scores.confusion.emplace_back();
    for (int64_t taken_for = 0; taken_for < channels; ++taken_for)
      scores.confusion.back().push_back(sum(kConfusion, c * channels + taken_for));
  }
  const auto mean_of_occurring = [&] {
    const auto mean = [&](double ClassScores::* score) {
      double total = 0;
      for (const int64_t c : occurring) total += scores.classes[c].*score;
      return share(total, occurring.size());
    };
    return ClassScores{mean(&ClassScores::iou), mean(&ClassScores::dice), mean(&ClassScores::soft_iou), accuracy};
  };
  scores.overall = mean_of_occurring();
  std::erase(occurring, 0);
  if (excludes) scores.foreground = mean_of_occurring();
  if (channels == 1) {
    const double hits = sum(kHits);
    const double missed = sum(kActual) - hits;
    scores.confusion = {{positions - sum(kPredicted) - missed, sum(kPredicted) - hits}, {missed, hits}};
  }
}

}  // namespace ortrain
