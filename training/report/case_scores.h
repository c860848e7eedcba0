// The scores of one whole case, as MONAI and scikit-image define them.
#pragma once

#include "training/report/measures.h"

namespace ortrain {

// All are [spatial..., C]. `counted` has one channel, or no elements if every position counts.
struct ScoredCase {
  Tensor prediction;
  Tensor target;
  Tensor counted;
  std::vector<double> spacing;  // For each axis; empty for 1.
};

// Of probabilities: dice, iou, precision, recall and hd95, as means over the foreground's classes that the case or its
// prediction holds, and for several classes also "dice/NAME" and so on.
std::vector<Measure> mask_scores(const ScoredCase& one, bool excludes, const std::vector<std::string>& class_names);
// psnr, and ssim where every side has 7 pixels or more. Their peak is the range of the case's target.
std::vector<Measure> picture_scores(const ScoredCase& one);

// A row for each case, under its name.
std::string cases_csv(const std::vector<std::pair<std::string, std::vector<Measure>>>& cases);

}  // namespace ortrain
