// Sums that the step's graph takes over a batch, and the scores that follow from them.
#pragma once

#include <optional>
#include <vector>

#include "training/step/loss.h"

namespace ortrain {

// Thresholded at one half for labels, and by the greatest channel for classes. A class that neither the targets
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
  std::optional<ClassScores> foreground;  // The same mean without class 0, of classes that exclude each other.
  std::optional<double> psnr;             // For plain numbers, in decibels. The peak is the range of the targets.
  bool constant_predictions = false;

  // Only with Detail::cases. How many positions of each class, by row, were taken for each; of up to 24 classes.
  std::vector<std::vector<double>> confusion;
  // The names of the samples with the lowest Dice or PSNR, and that score.
  std::vector<std::pair<std::string, double>> worst;

  // The foreground's mean Dice, or else the PSNR, or else the negative of the loss.
  double headline() const;
};

// In decibels. Constant targets have no range, and get 1.
double peak_signal_to_noise(double mean_squared_error, double range);

enum class Detail { sums, cases };

// These add outputs to the graph, which Tally takes by name.
void output_loss(Graph& graph, const BatchLoss& loss, const Target& target);
void output_class_sums(Graph& graph, const Prediction& prediction, const Target& target, Detail detail = Detail::sums);
void output_squared_error(Graph& graph, const Prediction& prediction, const Target& target,
                          Detail detail = Detail::sums);

inline constexpr const char* kLossOutput = "loss";

// Adds up the outputs of any number of batches. The scores do not depend on how a set was cut into them.
class Tally {
 public:
  Tally() = default;
  explicit Tally(NamedTensors sums) : sums_(std::move(sums)) {}

  void add(const NamedTensors& outputs, int64_t samples);
  void add(const Tally& other);
  // Of outputs with Detail::cases, the part of one sample. It has no loss.
  static Tally of_sample(const NamedTensors& outputs, int64_t index);
  bool is_empty() const;  // No position has counted.
  Scores scores() const;
  const NamedTensors& sums() const { return sums_; }

 private:
  void add(const std::string& name, const Tensor& values);
  double sum(const std::string& name, int64_t index = 0) const;
  double loss() const;
  void score_classes(Scores& scores) const;

  NamedTensors sums_;
};

}  // namespace ortrain
