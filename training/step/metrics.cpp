#include "training/step/metrics.h"

#include <cmath>
#include <numeric>

#include "ops/reduce.h"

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

double share(double part, double whole) { return whole > 0 ? part / whole : 1; }

// 1 where a channel's class is predicted.
ValueId decisions(Graph& graph, const Prediction& prediction) {
  if (prediction.link == Link::sigmoid) return map(graph, {prediction.logits}, [](Scalars x) { return 0 < x[0]; });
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

void output_loss(Graph& graph, ValueId loss, const Target& target) {
  graph.outputs.push_back({kLossOutput, loss});
  graph.outputs.push_back({kPositions, count_positions(graph, target)});
}

void output_class_sums(Graph& graph, const Prediction& prediction, const Target& target) {
  const std::vector<ValueId> hard = {decisions(graph, prediction), target.values};
  const std::vector<ValueId> soft = {probabilities(graph, prediction), target.values};
  const auto output = [&](const char* name, const std::vector<ValueId>& pair, Scalar (*formula)(Scalars)) {
    graph.outputs.push_back({name, sum_by_class(graph, target, pair, formula)});
  };
  output(kHits, hard, [](Scalars x) { return x[0] * (0.5 <= x[1]); });
  output(kPredicted, {hard[0]}, [](Scalars x) { return x[0]; });
  output(kActual, {hard[1]}, [](Scalars x) { return 0.5 <= x[0]; });
  output(kSoftCommon, soft, [](Scalars x) { return x[0] * x[1]; });
  output(kSoftBoth, soft, [](Scalars x) { return x[0] + x[1]; });
  if (prediction.link == Link::softmax) graph.outputs.push_back({kExclusive, fill(graph, {}, 1)});
}

void output_squared_error(Graph& graph, const Prediction& prediction, const Target& target) {
  const double channels = graph.shape(prediction.values).back();
  const ValueId sums = sum_by_class(graph, target, {prediction.values, target.values},
                                    [&](Scalars x) { return (x[0] - x[1]) * (x[0] - x[1]) / channels; });
  graph.outputs.push_back({kSquaredError, sum_all(graph, sums)});
}

void Tally::add(const NamedTensors& outputs, int64_t samples) {
  for (const auto& [name, values] : outputs) {
    if (name != kLossOutput) add(name, values);
  }
  add(kLossOutput, Tensor::filled({}, outputs.at(kLossOutput).at(0) * outputs.at(kPositions).at(0), DType::f64));
  add(kSamples, Tensor::filled({}, samples, DType::f64));
}

void Tally::add(const std::string& name, const Tensor& values) {
  Tensor& sums = sums_.try_emplace(name, Shape{values.size()}, DType::f64).first->second;
  for (int64_t i = 0; i < values.size(); ++i) sums.set(i, sums.at(i) + values.at(i));
}

void Tally::add(const Tally& other) {
  for (const auto& [name, sums] : other.sums_) add(name, sums);
}

bool Tally::is_empty() const { return sum(kPositions) == 0; }

double Tally::sum(const std::string& name, int64_t index) const {
  const auto found = sums_.find(name);
  return found == sums_.end() ? 0 : found->second.at(index);
}

Scores Tally::scores() const {
  Scores scores{.samples = std::llround(sum(kSamples))};
  const double positions = sum(kPositions);
  if (positions == 0) return scores;
  scores.loss = sum(kLossOutput) / positions;
  if (sums_.contains(kSquaredError)) scores.psnr = -10 * std::log10(sum(kSquaredError) / positions);
  if (sums_.contains(kHits)) score_classes(scores);
  return scores;
}

void Tally::score_classes(Scores& scores) const {
  const double positions = sum(kPositions);
  const int64_t channels = sums_.at(kHits).size();
  ClassScores total;
  int occurring = 0;
  scores.constant_predictions = true;
  for (int64_t c = 0; c < channels; ++c) {
    const double hits = sum(kHits, c);
    const double predicted = sum(kPredicted, c);
    const double both = predicted + sum(kActual, c);
    const ClassScores one{.iou = share(hits, both - hits),
                          .dice = share(2 * hits, both),
                          .soft_iou = share(sum(kSoftCommon, c), sum(kSoftBoth, c) - sum(kSoftCommon, c)),
                          .accuracy = 1 - (both - 2 * hits) / positions};
    scores.classes.push_back(one);
    if (predicted > 0 && predicted < positions) scores.constant_predictions = false;
    total.accuracy += sum(kExclusive) > 0 ? hits / positions : one.accuracy / channels;
    if (both == 0) continue;
    ++occurring;
    total.iou += one.iou;
    total.dice += one.dice;
    total.soft_iou += one.soft_iou;
  }
  scores.overall = {share(total.iou, occurring), share(total.dice, occurring), share(total.soft_iou, occurring),
                    total.accuracy};
}

}  // namespace ortrain
