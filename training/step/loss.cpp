#include "training/step/loss.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "ops/reduce.h"
#include "runtime/error.h"
#include "runtime/words.h"
#include "training/step/own_loss.h"

namespace ortrain {
namespace {

constexpr std::array<std::string_view, 8> kNames = {"bce", "ce", "dice", "jaccard", "focal", "mse", "l1", "own"};

LossTerm parse_term(std::string_view term) {
  LossTerm result;
  if (const size_t star = term.find('*'); star != std::string_view::npos) {
    result.weight = to_number<double>(term.substr(0, star)).value_or(0);
    if (!(result.weight > 0) || std::isinf(result.weight)) {
      fail("the weight in the loss term '{}' is not a positive number. Write it as in 0.5*dice.", term);
    }
    term.remove_prefix(star + 1);
  }
  const auto* name = std::ranges::find(kNames, term);
  if (name == kNames.end()) {
    fail(
        "there is no loss '{}'. Use bce, ce, dice, jaccard, focal, mse, l1, a sum such as bce+0.5*dice, or a .onnx "
        "file.",
        term);
  }
  result.kind = static_cast<LossKind>(name - kNames.begin());
  return result;
}

class LossBuilder {
 public:
  LossBuilder(Graph& graph, const Loss& loss, const Prediction& prediction, const Target& target,
              const std::vector<int>& to_users)
      : graph_(graph), loss_(loss), prediction_(prediction), target_(target), weighted_(target), to_users_(to_users) {
    if (target.weights != kNoValue)
      weighted_.counted = target.counted == kNoValue ? target.weights : multiply(graph, target.counted, target.weights);
    const int64_t classes = std::max<int64_t>(channels(), 2);
    if (!loss.class_weights.empty() && !loss.wants_classes())
      fail("--class-weights is for classes, and the loss {} has none. Leave it out.", to_string(loss.terms));
    if (!loss.class_weights.empty() && std::ssize(loss.class_weights) != classes) {
      fail("--class-weights has {} numbers, but the model tells {} classes apart. Give one for each.",
           loss.class_weights.size(), classes);
    }
    if (std::ranges::any_of(loss.class_weights, [](double weight) { return !(weight >= 0); }) ||
        std::ranges::max(channel_weights()) == 0) {
      fail("--class-weights may not be negative, or 0 for every output channel.");
    }
    if (!(loss.focal_gamma >= 0)) fail("--focal-gamma may not be negative.");
  }

  Fraction term(LossKind kind) {
    switch (kind) {
      case LossKind::bce:
        return binary_entropy(0);
      case LossKind::ce:
        if (channels() == 1) fail("the loss ce needs two or more output channels, but the model has one. Use bce.");
        return categorical_entropy(0);
      case LossKind::focal:
        return prediction_.link == Link::sigmoid ? binary_entropy(loss_.focal_gamma)
                                                 : categorical_entropy(loss_.focal_gamma);
      case LossKind::dice:
      case LossKind::jaccard:
        return overlap(kind);
      case LossKind::mse:
        return mean_of({prediction_.values, target_.values}, [](Scalars x) { return (x[0] - x[1]) * (x[0] - x[1]); });
      case LossKind::own:
        return own();
      case LossKind::l1:
        break;
    }
    return mean_of({prediction_.values, target_.values}, [](Scalars x) { return (x[0] - x[1]).apply(Opcode::abs); });
  }

 private:
  int64_t channels() const { return graph_.shape(prediction_.values).back(); }
  int class_axis() const { return static_cast<int>(graph_.shape(prediction_.values).size()) - 1; }

  // For one channel, the foreground's.
  std::vector<float> channel_weights() const {
    if (loss_.class_weights.empty()) return std::vector<float>(channels(), 1);
    return {loss_.class_weights.end() - channels(), loss_.class_weights.end()};
  }
  ValueId weights() { return graph_.add_constant(Tensor({channels()}, channel_weights())); }

  ValueId total(std::vector<ValueId> inputs, const std::function<Scalar(Scalars)>& formula) {
    return sum_all(graph_, sum_by_class(graph_, weighted_, std::move(inputs), formula));
  }

  Fraction mean_of(std::vector<ValueId> inputs, const std::function<Scalar(Scalars)>& formula) {
    return {scale(graph_, total(std::move(inputs), formula), 1.0 / channels()), count_positions(graph_, target_)};
  }

  // Scales an entropy down where the prediction misses by little. The floor keeps the power's gradient finite.
  static Scalar focus(Scalar entropy, Scalar miss, double gamma) {
    if (gamma == 0) return entropy;
    return entropy * (gamma == 2 ? miss * miss : power(maximum(miss, 1e-12), gamma));
  }

  // Each channel against all the others, as a logit.
  ValueId binary_logits() {
    if (prediction_.link == Link::sigmoid) return prediction_.logits;
    return map(graph_, {prediction_.logits, log_sum_exp(graph_, prediction_.logits, {class_axis()})}, [](Scalars x) {
      const Scalar log_p = x[0] - x[1];
      return log_p - maximum(1 - log_p.apply(Opcode::exp), 1e-7).apply(Opcode::log);
    });
  }

  Fraction binary_entropy(double gamma) {
    const double background = channels() == 1 && !loss_.class_weights.empty() ? loss_.class_weights.front() : 1;
    if (gamma == 0 && loss_.class_weights.empty()) {
      return mean_of({binary_logits(), target_.values},
                     [](Scalars x) { return x[0].apply(Opcode::softplus) - x[0] * x[1]; });
    }
    return mean_of({binary_logits(), target_.values, weights()}, [&](Scalars x) {
      const Scalar p = x[0].apply(Opcode::sigmoid);
      const Scalar y = x[1];
      const Scalar entropy =
          x[2] * y * (-x[0]).apply(Opcode::softplus) + background * (1 - y) * x[0].apply(Opcode::softplus);
      return focus(entropy, y * (1 - p) + (1 - y) * p, gamma);
    });
  }

  Fraction categorical_entropy(double gamma) {
    const ValueId normalizer = log_sum_exp(graph_, prediction_.logits, {class_axis()});
    const ValueId sum = total({prediction_.logits, normalizer, target_.values, weights()}, [&](Scalars x) {
      return focus(x[3] * x[2] * (x[1] - x[0]), 1 - (x[0] - x[1]).apply(Opcode::exp), gamma);
    });
    if (loss_.class_weights.empty()) return {sum, count_positions(graph_, target_)};
    const auto product = [](Scalars x) { return x[0] * x[1]; };
    return {sum, sum_all(graph_, sum_by_class(graph_, target_, {target_.values, weights()}, product))};
  }

  // It is taken for a mean over the positions.
  Fraction own() {
    if (!loss_.own) fail("this model has no loss of its own. Give the file, as in --loss my_loss.onnx.");
    const ValueId loss = loss_.own->add_to(graph_, prediction_.values, target_.values, weighted_.counted, to_users_);
    const ValueId positions = count_positions(graph_, target_);
    return {multiply(graph_, loss, positions), positions};
  }

  // 1 - (2 common + 1) / (both + 1) and 1 - (common + 1) / (both - common + 1) have one numerator.
  Fraction overlap(LossKind kind) {
    const std::vector<ValueId> pair = {probabilities(graph_, prediction_), target_.values};
    const ValueId common = sum_by_class(graph_, weighted_, pair, [](Scalars x) { return x[0] * x[1]; });
    const ValueId both = sum_by_class(graph_, weighted_, pair, [](Scalars x) { return x[0] + x[1]; });
    const std::vector<float> shares = channel_weights();
    const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
    return {map(graph_, {common, both, weights()}, [&](Scalars x) { return (x[1] - 2 * x[0]) * x[2] / sum; }),
            kind == LossKind::dice ? both : map(graph_, {common, both}, [](Scalars x) { return x[1] - x[0]; }), true};
  }

  Graph& graph_;
  const Loss& loss_;
  Prediction prediction_;
  Target target_;
  Target weighted_;  // Whose positions count as much as their weights say.
  const std::vector<int>& to_users_;
};

}  // namespace

bool Loss::has(LossKind kind) const { return std::ranges::count(terms, kind, &LossTerm::kind) > 0; }

std::vector<LossTerm> Loss::terms_for(int64_t channels) const {
  if (!terms.empty()) return terms;
  if (task == data::Task::values) return {{LossKind::mse}};
  return {{channels == 1 || task == data::Task::labels ? LossKind::bce : LossKind::ce}};
}

bool Loss::wants_classes() const {
  if (terms.empty() || has(LossKind::own)) return task != data::Task::values;
  return std::ranges::any_of(
      terms, [](const LossTerm& term) { return term.kind != LossKind::mse && term.kind != LossKind::l1; });
}

std::vector<LossTerm> parse_loss(std::string_view sum) {
  std::string rest(sum);
  std::erase(rest, ' ');
  std::vector<LossTerm> terms;
  for (size_t begin = 0; begin <= rest.size();) {
    const size_t end = std::min(rest.find('+', begin), rest.size());
    terms.push_back(parse_term(std::string_view(rest).substr(begin, end - begin)));
    begin = end + 1;
  }
  return terms;
}

std::string to_string(const std::vector<LossTerm>& terms) {
  std::string sum;
  for (const LossTerm& term : terms) {
    if (!sum.empty()) sum += '+';
    if (term.weight != 1) sum += text("{}*", term.weight);
    sum += kNames[static_cast<size_t>(term.kind)];
  }
  return sum;
}

ValueId probabilities(Graph& graph, const Prediction& prediction) {
  const ValueId logits = prediction.logits;
  if (prediction.link == Link::sigmoid)
    return map(graph, {logits}, [](Scalars x) { return x[0].apply(Opcode::sigmoid); });
  const ValueId normalizer = log_sum_exp(graph, logits, {static_cast<int>(graph.shape(logits).size()) - 1});
  return map(graph, {logits, normalizer}, [](Scalars x) { return (x[0] - x[1]).apply(Opcode::exp); });
}

ValueId count_positions(Graph& graph, const Target& target) {
  if (target.counted != kNoValue) return sum_all(graph, target.counted);
  const Shape shape = graph.shape(target.values);
  const int64_t positions = element_count(shape) / shape.back();
  return graph.add_constant(Tensor::filled({}, positions));
}

ValueId sum_by_class(Graph& graph, const Target& target, std::vector<ValueId> inputs,
                     const std::function<Scalar(Scalars)>& formula, bool by_sample) {
  const bool masked = target.counted != kNoValue;
  if (masked) inputs.push_back(target.counted);
  const ValueId terms = map(graph, inputs, [&](Scalars x) { return masked ? formula(x) * x.back() : formula(x); });
  std::vector<int> positions(graph.shape(terms).size() - 1);
  std::iota(positions.begin(), positions.end(), 0);
  if (by_sample) positions.erase(positions.begin());
  return reduce(graph, terms, Combiner::sum, positions);
}

void add_loss(Graph& graph, const Loss& loss, const Prediction& prediction, const Target& target, BatchLoss& sum,
              double weight, const std::vector<int>& to_users) {
  const Shape shape = graph.shape(prediction.values);
  LossBuilder builder(graph, loss, prediction, target, to_users);
  ValueId averaged_over = kNoValue;
  for (const LossTerm& term : loss.terms_for(shape.back())) {
    Fraction part = builder.term(term.kind);
    if (term.weight * weight != 1) part.numerator = scale(graph, part.numerator, term.weight * weight);
    // A batch in which nothing counts has a loss of zero.
    const ValueId value = sum_all(graph, map(graph, {part.numerator, part.denominator}, [&](Scalars x) {
                                    return x[0] / (part.is_smoothed ? x[1] + 1 : maximum(x[1], 1e-12));
                                  }));
    sum.value = sum.value == kNoValue ? value : add(graph, sum.value, value);
    sum.fractions.push_back(part);
    if (averaged_over == kNoValue && !part.is_smoothed) averaged_over = part.denominator;
  }
  if (sum.mass != kNoValue) return;
  if (averaged_over == kNoValue) averaged_over = count_positions(graph, target);
  sum.mass = scale(graph, averaged_over, static_cast<double>(shape.back()) / element_count(shape));
}

}  // namespace ortrain
