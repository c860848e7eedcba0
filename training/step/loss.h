// Losses, as nodes of the step's graph.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops/elementwise.h"

namespace ortrain {

enum class LossKind { bce, ce, dice, jaccard, focal, mse, l1 };

struct LossTerm {
  LossKind kind = LossKind::bce;
  double weight = 1;
};

struct Loss {
  std::vector<LossTerm> terms;  // None: bce for one channel, and ce for more.
  // One a class; for one channel, the background's and the foreground's. None: all 1.
  std::vector<double> class_weights;
  double focal_gamma = 2;

  bool has(LossKind kind) const;
  // With the default in place of none.
  std::vector<LossTerm> terms_for(int64_t channels) const;
  // Whether targets are classes, as opposed to plain numbers.
  bool wants_classes() const;
};

// "bce", "bce+dice", "0.5*ce + 2*dice".
std::vector<LossTerm> parse_loss(std::string_view sum);
std::string to_string(const std::vector<LossTerm>& terms);

// What turns a model's logits into probabilities.
enum class Link { sigmoid, softmax };

// A model's output, with the classes along the last axis.
struct Prediction {
  ValueId values = kNoValue;
  ValueId logits = kNoValue;  // The same as `values`, unless the model ends in the link or its logarithm.
  Link link = Link::sigmoid;
};

struct Target {
  ValueId values = kNoValue;  // Of the prediction's shape.
  // 1 where a position counts and 0 where it does not, with extent 1 along the classes. kNoValue if all count.
  ValueId counted = kNoValue;
};

ValueId probabilities(Graph& graph, const Prediction& prediction);
// A scalar: how many positions count.
ValueId count_positions(Graph& graph, const Target& target);
// Sums a formula of `inputs` over the positions that count, for each class.
ValueId sum_by_class(Graph& graph, const Target& target, std::vector<ValueId> inputs,
                     const std::function<Scalar(Scalars)>& formula);

// A scalar.
ValueId add_loss(Graph& graph, const Loss& loss, const Prediction& prediction, const Target& target);

}  // namespace ortrain
