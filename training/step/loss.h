// Losses, as nodes of the step's graph.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "data/cases/task.h"
#include "ops/elementwise.h"

namespace ortrain {

enum class LossKind { bce, ce, dice, jaccard, focal, mse, l1, own };

class OwnLoss;

struct LossTerm {
  LossKind kind = LossKind::bce;
  double weight = 1;
};

struct Loss {
  std::vector<LossTerm> terms;  // None: what suits the task.
  // One a class; for one channel, the background's and the foreground's. None: all 1.
  std::vector<double> class_weights;
  double focal_gamma = 2;
  // Of the term `own`. Without a file it is the graph in the model's card.
  std::filesystem::path file;
  std::shared_ptr<const OwnLoss> own;
  std::optional<data::Task> task;  // Once that is known.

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
  bool excludes = false;  // Whether the greatest channel wins, as opposed to each standing for itself.
};

struct Target {
  ValueId values = kNoValue;  // Of the prediction's shape.
  // 1 where a position counts and 0 where it does not, with extent 1 along the classes. kNoValue if all count.
  ValueId counted = kNoValue;
  ValueId weights = kNoValue;  // Of that shape too: what each position's loss is multiplied by.
};

ValueId probabilities(Graph& graph, const Prediction& prediction);
// A scalar: how many positions count.
ValueId count_positions(Graph& graph, const Target& target);
// Sums a formula of `inputs` over the positions that count, for each class, and perhaps for each sample.
ValueId sum_by_class(Graph& graph, const Target& target, std::vector<ValueId> inputs,
                     const std::function<Scalar(Scalars)>& formula, bool by_sample = false);

// Every loss is a sum of these, over their elements. Both parts add up over batches, which gives a whole set's loss.
struct Fraction {
  ValueId numerator = kNoValue;
  ValueId denominator = kNoValue;
  bool is_smoothed = false;  // Whether 1 is added to the denominator in the end.
};

struct BatchLoss {
  ValueId value = kNoValue;  // A scalar.
  std::vector<Fraction> fractions;
  // A scalar: what the first mean is taken over, as a share of all positions. It weighs the batch against others.
  ValueId mass = kNoValue;
};

// Adds the loss of one output to `sum`. `to_users` turns our layout into the model's own.
void add_loss(Graph& graph, const Loss& loss, const Prediction& prediction, const Target& target, BatchLoss& sum,
              double weight = 1, const std::vector<int>& to_users = {});

}  // namespace ortrain
