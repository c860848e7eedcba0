#include "recipe/choose.h"

#include <gtest/gtest.h>

#include "tests/support/support.h"

namespace ortrain {
namespace {

DataTraits cases_of(int count, const Shape& extent, const std::vector<double>& spacing, int64_t outputs = 1) {
  DataTraits data{.outputs = outputs, .groups = count};
  data.survey.cases.assign(count, {extent, spacing});
  data.survey.values = {{.low = 0, .high = 900, .count = 10, .sum = 4000, .squares = 1e5}};
  data.survey.class_shares = {0.99, 0.01};
  return data;
}

// As on a machine of 100 GFLOP/s.
std::optional<double> modelled_seconds(const Trial& trial) {
  const double taps = trial.size.size() == 2 ? 9 : 27;
  return 3e-10 * taps * trial.network.filters * trial.network.filters * element_count(trial.size) * trial.batch;
}

Recipe recipe_in(const Choice& choice) {
  const Recipe recipe = recipe_of(kTrain, choice.settings);
  require_effect(recipe);
  return recipe;
}

TEST(Choosing, SmallVolumesAreTakenWholeAndMoreTimeBuysAWiderNetwork) {
  const DataTraits data = cases_of(200, {35, 50, 35}, {1, 1, 1}, 3);
  const Choice quick = choose_recipe(data, 10, modelled_seconds);
  EXPECT_EQ(quick.network.dimensions, 3);
  EXPECT_EQ(quick.network.depth, 2);
  EXPECT_TRUE(recipe_in(quick).crop.empty());
  EXPECT_EQ(recipe_in(quick).data.images.normalize, "zscore");
  EXPECT_GT(choose_recipe(data, 1000, modelled_seconds).network.filters, quick.network.filters);
}

TEST(Choosing, ThickSlicesArePooledLateAndUnlikePixelsResampled) {
  DataTraits data = cases_of(30, {40, 320, 320}, {4, 0.7, 0.7});
  data.survey.cases.front().spacing = {3, 0.5, 0.5};
  const Choice choice = choose_recipe(data, 600, modelled_seconds);
  EXPECT_EQ(choice.network.strides.front(), (Shape{1, 2, 2}));
  EXPECT_EQ(choice.network.kernels.front(), (Shape{1, 3, 3}));
  EXPECT_EQ(choice.settings.at("spacing"), Words{"4,0.7,0.7"});
  const Shape crop = recipe_in(choice).crop;
  EXPECT_LT(crop[0], crop[1] / 2);

  const testing::ScratchFolder folder;
  write_unet(folder / "unet.onnx", choice.network);
  EXPECT_EQ(Model(folder / "unet.onnx").output_size(crop), crop);
}

TEST(Choosing, OneHugeSceneIsCroppedAroundItsRareClassInTheTimeGiven) {
  std::vector<Trial> tried;
  const Choice choice = choose_recipe(cases_of(1, {1, 40000, 60000}, {}), 30, [&](const Trial& trial) {
    tried.push_back(trial);
    return modelled_seconds(trial);
  });
  const Recipe recipe = recipe_in(choice);
  EXPECT_EQ(recipe.crop.size(), 2);
  EXPECT_GT(recipe.sampling.foreground, 0);
  EXPECT_FALSE(recipe.validation.holds_out());
  EXPECT_NEAR(*recipe.steps * *modelled_seconds(tried[tried.size() - 2]) / 60, 30, 3);
  testing::expect_error(
      [&] { choose_recipe(cases_of(1, {1, 64, 64}, {}), 1, [](const Trial&) { return std::nullopt; }); }, {"--memory"});
}

}  // namespace
}  // namespace ortrain
