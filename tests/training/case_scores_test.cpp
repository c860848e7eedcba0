// Expected values are those of MONAI's compute_hausdorff_distance and scikit-image's structural_similarity.
#include "training/report/case_scores.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

namespace ortrain {
namespace {

Tensor volume_of(const std::function<float(int z, int y, int x)>& value) {
  Tensor volume({9, 20, 24, 1});
  for (int at = 0; at < volume.size(); ++at) volume.floats()[at] = value(at / 480, at / 24 % 20, at % 24);
  return volume;
}

double score(const std::vector<Measure>& measures, const std::string& name) {
  return std::ranges::find(measures, name, &Measure::name)->value;
}

TEST(CaseScores, DistancesAreInTheWorldsUnits) {
  const Tensor found = volume_of([](int z, int y, int x) { return std::hypot(3 * (z - 4), y - 9, x - 15) < 8; });
  const Tensor truth = volume_of([](int z, int y, int x) { return z < 6 && y > 4 && y < 13 && x > 2 && x < 16; });
  const auto scores = mask_scores({found, truth, {}, {2.5, 0.5, 0.75}}, false, {"a"});
  EXPECT_NEAR(score(scores, "hd95"), 6.329494, 1e-4);
  EXPECT_NEAR(score(scores, "dice"), 0.3365456, 1e-6);
  EXPECT_NEAR(score(scores, "precision"), 0.3131034, 1e-6);
  EXPECT_NEAR(score(mask_scores({Tensor(truth.shape()), truth}, false, {"a"}), "hd95"), std::hypot(9, 20, 24), 1e-9);
}

TEST(CaseScores, PicturesTakeTheirPeakFromTheTarget) {
  const Tensor truth = volume_of([](int z, int y, int x) { return 600 + 100 * std::sin(0.3 * x + 0.2 * y) + 5 * z; });
  const Tensor found =
      volume_of([&](int z, int y, int x) { return truth.at(480 * z + 24 * y + x) + (7 * x + 3 * y + z) % 41; });
  const auto scores = picture_scores({found, truth});
  EXPECT_NEAR(score(scores, "psnr"), 20.30093, 1e-4);
  EXPECT_NEAR(score(scores, "ssim"), 0.9602742, 1e-5);
}

TEST(CaseScores, NamesStayText) {
  EXPECT_EQ(cases_csv({{"=1+1", {{"dice", 1}}}, {"a,b", {}}}), "case,dice\n./=1+1,1\n\"a,b\",\n");
}

}  // namespace
}  // namespace ortrain
