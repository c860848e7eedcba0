// Sums that the step's graph takes over a batch, and the scores that follow from them.
#pragma once

#include <optional>
#include <vector>

#include "training/step/loss.h"

namespace ortrain {

// Thresholded at one half for a sigmoid, and by the greatest class for a softmax. A class that neither the targets
// nor the predictions hold scores 1.
struct ClassScores {
  double iou = 0;
  double dice = 0;
  double soft_iou = 0;  // Of the probabilities.
  double accuracy = 0;  // Of this class against the rest.
};

struct Scores {
  int64_t samples = 0;
  double loss = 0;
  // For classes: an entry for each channel, and their mean over the classes that occur. The overall accuracy is the
  // share of positions that are right.
  std::vector<ClassScores> classes;
  std::optional<ClassScores> overall;
  std::optional<double> psnr;  // For plain numbers, in decibels, with 1 as the peak.
  bool constant_predictions = false;
};

// These add outputs to the graph, which Tally takes by name.
void output_loss(Graph& graph, ValueId loss, const Target& target);
void output_class_sums(Graph& graph, const Prediction& prediction, const Target& target);
void output_squared_error(Graph& graph, const Prediction& prediction, const Target& target);

inline constexpr const char* kLossOutput = "loss";

// Adds up the outputs of any number of batches.
class Tally {
 public:
  Tally() = default;
  explicit Tally(NamedTensors sums) : sums_(std::move(sums)) {}

  void add(const NamedTensors& outputs, int64_t samples);
  void add(const Tally& other);
  bool is_empty() const;  // No position has counted.
  Scores scores() const;
  const NamedTensors& sums() const { return sums_; }

 private:
  void add(const std::string& name, const Tensor& values);
  double sum(const std::string& name, int64_t index = 0) const;
  void score_classes(Scores& scores) const;

  NamedTensors sums_;
};

}  // namespace ortrain
