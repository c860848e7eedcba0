// What belongs to a case, what its labels mean, and which cases stay together.
#include <cmath>
#include <set>

#include "runtime/error.h"
#include "tests/data/datasets.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

Dataset with_targets(const Tensor& targets, DatasetOptions options) {
  options.target.channels = targets.shape().back();
  return {images_of(Tensor({1, 1, targets.shape()[2], 1}), {}), images_of(targets, options.target), options};
}

TEST(Task, FollowsFromTheTargetsAndTheHead) {
  const Tensor one_hot({1, 1, 2, 2}, {1, 0, 0, 1});
  const Tensor nested({1, 1, 2, 2}, {1, 0, 1, 1});
  const Tensor with_background({1, 1, 2, 2}, {0, 0, 0, 1});
  EXPECT_EQ(with_targets(one_hot, {}).task(), Task::classes);
  EXPECT_EQ(with_targets(one_hot, {.head = Activation::sigmoid}).task(), Task::labels);
  EXPECT_EQ(with_targets(one_hot, {.task = Task::labels}).task(), Task::labels);
  EXPECT_EQ(with_targets(with_background, {}).task(), Task::labels);
  EXPECT_EQ(with_targets(nested, {}).task(), Task::labels);
  EXPECT_EQ(with_targets(nested, {}).survey().class_shares, (std::vector{1.0, 0.5}));
  EXPECT_EQ(with_targets(nested, {.masks = false}).task(), Task::values);
  expect_error([&] { with_targets(nested, {.head = Activation::softmax}); }, {"overlap", "Softmax"});
}

TEST_F(Datasets, AVoidValueIsNeverRankedAsAClass) {
  add("a.png", {0, 1, 3, 255});
  expect_error([&] { open(4); }, {"255", "--ignore-label"});
  EXPECT_EQ(open(4, {.ignore_label = "255"}).class_pixels(), (std::vector<int64_t>{1, 1, 0, 1}));
  EXPECT_EQ(open(4, {.classes = "0,1,3,255"}).class_pixels(), (std::vector<int64_t>{1, 1, 1, 1}));
  expect_error([] { with_targets(Tensor({1, 1, 2, 1}, {-100, 1}), {}); }, {"--ignore-label=-100"});
}

TEST_F(Datasets, AnIgnoredValueIsNeverAClass) {
  add("a.png", {0, 1, 2});
  const Dataset set = open(3, {.ignore_label = "0"});
  EXPECT_EQ(set.class_map()->describe(), "3 -> class 0, 1 -> class 1, 2 -> class 2, 0 ignored");
  EXPECT_EQ(open(3, {.classes = "0,1,2", .ignore_label = "0"}).class_map(), set.class_map());
  EXPECT_EQ(open(1, {.classes = "0-1,2", .ignore_label = "0"}).class_map()->describe(),
            "3+0-1 -> background, 2 -> foreground, 0 ignored");
  expect_error([&] { open(3, {.classes = "0,1,*", .ignore_label = "0"}); }, {"0 is both"});
}

TEST_F(Datasets, LabelsThatJpegHasRuinedAreRefused) {
  Floats mask(32);
  std::fill(mask.begin() + 13, mask.end(), 2);
  add("a.jpg", mask);
  for (const int channels : {1, 3}) expect_error([&] { open(channels); }, {"lossy", "PNG"});
}

TEST_F(Datasets, NoDataCountsNowhere) {
  add("a.png", {0, 255, 255});
  fs::remove(folder_ / "images" / "a.png");
  save(folder_ / "images" / "a.tif", Tensor({1, 3, 1}, {2, NAN, 4}),
       {.rendering = Rendering::values, .has_gaps = true});
  const Dataset set = open(1, {.preparation = {.normalisation = Normalisation::parse("zscore")}});
  EXPECT_EQ(floats_of(set.sample(0).input), (Floats{-1, 0, 1}));
  EXPECT_EQ(floats_of(set.sample(0).weight), (Floats{1, 0, 1}));
  EXPECT_EQ(set.survey().values.at(0).mean(), 3);
  EXPECT_EQ(set.survey().class_shares, (std::vector{0.5, 0.5}));
}

TEST(RawPixels, OfAnotherDepthThanTheModelsNeedTheUsersWord) {
  const Image deep{.name = "deep.png", .stored = Raster(Tensor({1, 1, 1}, {4000})), .full_scale = 65535};
  const Image bytes{.stored = Raster(Tensor({1, 1, 1}, {200})), .full_scale = 255};
  const Preparation by_model{.normalisation = Normalisation::parse("stored"), .model_full_scale = 255};
  const Preparation by_deep_model{.normalisation = by_model.normalisation, .model_full_scale = 65535};
  EXPECT_THROW(prepare(bytes, by_deep_model).read(), Error);
  EXPECT_NEAR(floats_of(prepare(deep, by_deep_model)).at(0), 4000, 1e-2);
  EXPECT_THROW(prepare(deep, by_model).read(), Error);
  EXPECT_NEAR(floats_of(prepare(bytes, by_model)).at(0), 200, 1e-3);
  EXPECT_NEAR(floats_of(prepare(deep, {.normalisation = Normalisation::parse("stored")})).at(0), 4000, 1e-2);
}

TEST_F(Datasets, AMasksNoDataIsIgnoredUnlessItMayBeAClass) {
  const auto mask = [&](const Floats& logits) {
    save_row(folder_ / "images" / "a.png", logits);
    save(folder_ / "masks" / "a.tif", Tensor({1, std::ssize(logits), 1}, logits), {.has_gaps = true});
  };
  mask({-1, 1, NAN});
  EXPECT_EQ(floats_of(open(1).sample(0).weight), (Floats{1, 1, 0}));
  mask({-1, NAN});
  expect_error([&] { open(1); }, {"no-data", "--ignore-label 254"});
}

TEST_F(Datasets, ChannelsMayBeFilesOfTheirOwn) {
  save_row(folder_ / "masks" / "c1.png", {0, 255});
  save_row(folder_ / "images" / "c1_0000.png", {0, 51});
  save_row(folder_ / "images" / "c1_0001.png", {255, 0});
  EXPECT_EQ(floats_of(open(1, {.input = {.channels = 2}}).sample(0).input), (Floats{0, 1, 0.2F, 0}));
  EXPECT_EQ(open_images(folder_ / "images" / "c1_0000.png", {.channels = 2}).at(0).stem(), "c1");
  EXPECT_EQ(open_images(folder_ / "images", {.channels = 1}).size(), 2);
  save_row(folder_ / "images" / "c2_0000.png", {0, 51});
  expect_error([&] { open_images(folder_ / "images", {.channels = 2}); }, {"c2_0000.png", "1 of the 2"});
}

TEST_F(Datasets, NestedFoldersPairAsTheyAreShipped) {
  for (const std::string name : {"ulm/ulm_01", "jena/jena_01"}) {
    save_row(folder_ / "images" / (name + "_leftImg8bit.png"), {0, 0});
    save_row(folder_ / "masks" / (name + "_gtFine_labelIds.png"), {0, 1});
    for (const char* other : {"_gtFine_color.png", "_gtFine_instanceIds.png"})
      save_row(folder_ / "masks" / (name + other), {9});
  }
  const Dataset set = open(1);
  ASSERT_EQ(set.size(), 2);
  EXPECT_EQ(set.at(1).target.file.filename(), "ulm_01_gtFine_labelIds.png");
  for (const char* name : {"p1/image.png", "p1/mask.png", "p2/image.png", "p2/mask.png"})
    save_row(folder_ / "both" / name, {0, 255});
  EXPECT_EQ(Dataset(folder_ / "both", folder_ / "both", {}).at(1).target.series, "p2/mask");
}

TEST_F(Datasets, WeightMapsAndFurtherInputsAreMatchedByName) {
  add("a.png", {0, 255});
  add("b.png", {255, 0});
  for (const auto& [name, value] : {std::pair{"b_weight.tif", 3.F}, {"a_weight.tif", 2.F}})
    save(folder_ / "maps" / name, Tensor({1, 2, 1}, {value, 0}));
  const Dataset set = open(1, {.weight_maps = folder_ / "maps", .further = {{folder_ / "masks"}}});
  EXPECT_EQ(floats_of(set.sample(1).weight_map), (Floats{3, 0}));
  EXPECT_EQ(floats_of(set.sample(1).further.at(0)), (Floats{1, 0}));
  save(folder_ / "maps" / "a_weight.tif", Tensor({1, 2, 1}, {-1, 0}));
  expect_error([&] { open(1, {.weight_maps = folder_ / "maps"}); }, {"a_weight.tif", "negative"});
}

TEST_F(Datasets, TheSurveyNeedsNoModel) {
  add("a.png", {0, 1, 3, 3});
  const Dataset set = open(0, {.input = {.rank = 5}, .target = {.rank = 5}});
  EXPECT_EQ(set.options().target.channels, 4);
  EXPECT_EQ(set.survey().cases.at(0).extent, (Shape{1, 1, 4}));
  EXPECT_EQ(set.survey().class_shares, (std::vector{0.25, 0.25, 0.0, 0.5}));
  EXPECT_NEAR(set.survey().values.at(0).mean(), 0.2, 1e-7);
}

TEST_F(Datasets, SplitsAndFoldsKeepEachFileOnOneSide) {
  const auto add_stack = [&](int number) {
    for (const char* side : {"images", "masks"}) save(folder_ / side / text("{}.tif", number), Tensor({5, 1, 2, 1}));
  };
  add_stack(0);
  const Dataset block = open(1).split(0.4, 1).second;
  EXPECT_EQ(std::pair(block.at(0).image.page, block.at(1).image.page), std::pair(3L, 4L));
  for (int number = 1; number < 4; ++number) add_stack(number);
  const Dataset set = open(1);
  std::set<std::string> validated;
  for (int fold = 0; fold < 4; ++fold) {
    const auto [training, validation] = set.fold(4, fold, 7);
    ASSERT_EQ(std::pair(training.size(), validation.size()), std::pair(15L, 5L));
    EXPECT_EQ(validation.at(0).group(), validation.at(4).group());
    validated.insert(validation.at(0).group());
  }
  EXPECT_EQ(validated.size(), 4);
  EXPECT_EQ(set.split(0.25, 7).second.at(4).name(), set.fold(4, 0, 7).second.at(4).name());
  expect_error([&] { set.fold(5, 0, 7); }, {"--folds"});
}

}  // namespace
}  // namespace ortrain::data
