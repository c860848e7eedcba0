#include <algorithm>
#include <set>

#include "data/cases/pairing.h"
#include "data/output/synthetic.h"
#include "data/sampling/batches.h"
#include "runtime/error.h"
#include "tests/data/datasets.h"

namespace ortrain::data {
namespace {

std::string paired(const Files& images, const Files& masks) {
  std::string result;
  for (const auto& [image, mask] : pair_by_name(images, masks).pairs)
    result += image.string() + ">" + mask.string() + " ";
  return result;
}

TEST(Pairing, GoesByNameAndNeverByOrder) {
  EXPECT_EQ(paired({"1.png", "10.png"}, {"10_mask.gif", "1_mask.gif"}), "1.png>1_mask.gif 10.png>10_mask.gif ");
  EXPECT_EQ(paired({"img_2.jpg", "A.PNG"}, {"a.png", "mask_002.png"}), "img_2.jpg>mask_002.png A.PNG>a.png ");
  EXPECT_EQ(paired({"c_1_0000.nii.gz"}, {"c_1.nii.gz", "c_2.nii.gz"}), "c_1_0000.nii.gz>c_1.nii.gz ");
  EXPECT_EQ(paired({"7_eye.tif", "8_eye.tif"}, {"8_hand1.gif", "7_hand1.gif"}),
            "7_eye.tif>7_hand1.gif 8_eye.tif>8_hand1.gif ");
  EXPECT_EQ(paired({"a_1_1.png", "a_1_2.png"}, {"a_2_1.png", "a_2_2.png"}), "");
  EXPECT_EQ(paired({"1.png", "2.png"}, {"3.png", "4.png"}), "");
  expect_error([] { paired({"a.png", "a.jpg"}, {"a.png"}); }, {"a.jpg", "Rename"});
}

TEST(Pairing, AFirstFrameIsNoChannel) {
  EXPECT_EQ(paired({"v1_0000.png", "v1_0001.png"}, {"v1_0000_mask.png", "v1_0001_mask.png"}),
            "v1_0000.png>v1_0000_mask.png v1_0001.png>v1_0001_mask.png ");
  EXPECT_EQ(pair_by_name({"v1_0000.png", "v1_0001.png"}, {"v1_0000_hand.png", "v1_0001_hand.png"}).pairs.size(), 2);
}

TEST(Pairing, NeitherCaseNorTheStorageOfAccentsMatters) {
  const Pairing pairing =
      pair_by_name({"Äa.png", "café.png", "Việt.png", "ЙОД.png", "Łe.png"},
                   {"äa.png", "cafe\u0301_mask.png", "vie\u0323\u0302t.png", "и\u0306од.png", "łé.png"});
  EXPECT_EQ(pairing.pairs.size(), 4);
  EXPECT_EQ(pairing.lone_images, Files{"Łe.png"});
  EXPECT_FALSE(pairing.guessed);
}

TEST(Pairing, TellsMasksApartInOneFolder) {
  EXPECT_EQ(tell_masks_apart({"a.png", "a_gt.png", "b.png"}).second, Files{"a_gt.png"});
  EXPECT_EQ(tell_masks_apart({"a.png", "a.jpg"}).second, Files{"a.png"});
}

TEST(ClassMap, ParsesAndSurvivesStorage) {
  ClassMap map = ClassMap::parse("sky=0, 1-3+#ff0000, *");
  map.ignored = {255, -1};
  map.palette = {{0, 0}, {1, label_of({0, 9, 0})}};
  EXPECT_EQ(map.class_of(3), 1);
  EXPECT_EQ(map.class_of(label_of({255, 0, 0})), 1);
  EXPECT_EQ(map.class_of(map.label_for(2)), 2);
  EXPECT_EQ(map.class_of(255), ClassMap::kIgnored);
  EXPECT_EQ(ClassMap::deserialise(map.serialise()), map);
  expect_error([] { ClassMap::parse("0-5,5"); }, {"5", "twice"});
  expect_error([] { ClassMap::parse("0,red"); }, {"red"});
  expect_error([] { ClassMap::deserialise("v2;0,1;;exact;indices"); }, {"newer"});
}

TEST_F(Datasets, ValuesAreRankedOverTheWholeSet) {
  add("a.png", {0, 255});
  add("b.png", {127, 0});
  write_file(folder_ / "masks" / "._a.png", "litter");
  write_file(folder_ / "masks" / "a.json", "{}");
  const Dataset set = open(3);
  EXPECT_EQ(floats_of(set.sample(0).target), (Floats{1, 0, 0, 0, 0, 1}));
  EXPECT_EQ(set.class_pixels(), (std::vector<int64_t>{2, 1, 1}));
  EXPECT_EQ(floats_of(open(1, {.classes = "0,*"}).sample(1).target), (Floats{1, 0}));
  EXPECT_EQ(floats_of(open(1, {.ignore_label = "127"}).sample(1).weight), (Floats{0, 1}));
  expect_error([&] { open(1); }, {"0, 127, 255", "--ignore-label"});
  expect_error([&] { open(4); }, {"--classes"});
  expect_error([&] { open(1, {.classes = "0,255"}); }, {"b.png", "127"});
}

TEST_F(Datasets, AKnownMapStandsAndAnUnknownValueIsAnError) {
  add("a.png", {0, 200});
  EXPECT_EQ(floats_of(open(3, {.class_map = ClassMap::parse("0,100,200")}).sample(0).target),
            (Floats{1, 0, 0, 0, 0, 1}));
  const ClassMap known = ClassMap::parse("200,255");
  expect_error([&] { open(1, {.class_map = known}); }, {"a.png", "value 0", "--ignore-label", "--classes"});
  EXPECT_EQ(open(1, {.ignore_label = "0", .class_map = known}).class_pixels(), (std::vector<int64_t>{1, 0}));
}

TEST_F(Datasets, NoiseGoesToTheClosestClassButAStrangeValueDoesNot) {
  add("a.jpg", Floats(16, 255));
  expect_error([&] { open(1, {.class_map = ClassMap::parse("0,1")}); }, {"value 255"});
}

TEST_F(Datasets, ArraysOfClassNumbersSuitAnyMap) {
  const Dataset set(images_of(Tensor({1, 1, 2, 1}), {}), images_of(Tensor({1, 1, 2, 1}, {1, 0}), {}),
                    {.target = {.channels = 1}, .class_map = ClassMap::parse("0,255")});
  EXPECT_EQ(floats_of(set.sample(0).target), (Floats{1, 0}));
}

TEST_F(Datasets, PaletteMasksKeepTheirClassesInRgb) {
  const Floats one_of_each = {1, 0, 0, 0, 1, 0, 0, 0, 1};
  add("a.png", {0, 0, 0});
  save(folder_ / "masks" / "a.png", Tensor({1, 3, 3}, one_of_each), {});
  const ClassMap trained = ClassMap::deserialise(open(3).class_map()->serialise());
  // Ranked by their red, these would swap classes 1 and 2.
  add("a.png",
      floats_of(mapped(values_of(open_one(folder_ / "masks" / "a.png")), 3,
                       [](const float* from, float* to, int64_t pixels) {
                         for (int64_t i = 0; i < 3 * pixels; ++i) to[i] = from[i] * 255;
                       })),
      3);
  EXPECT_EQ(floats_of(open(3, {.class_map = trained}).sample(0).target), one_of_each);
}

TEST_F(Datasets, TheWhiteOfOneBitIsTheOtherMasksForeground) {
  save_row(folder_ / "images" / "b.png", Floats(16));
  add("a.png", {0, 0});
  write_tiff(folder_ / "masks" / "b.tif", {{.height = 1, .width = 16, .bits = 1}});  // Only the last pixel is white.
  for (const float foreground : {255, 1, 100}) {
    add("a.png", {0, foreground});
    EXPECT_EQ(open(1).class_pixels(), (std::vector<int64_t>{16, 2})) << foreground;
    EXPECT_EQ(floats_of(open(1).sample(1).target).back(), 1);
  }
}

TEST_F(Datasets, GuessedPairsNeedTheUsersWord) {
  add("a.png", {0, 255});
  std::filesystem::rename(folder_ / "masks" / "a.png", folder_ / "masks" / "zebra.png");
  expect_error([&] { open(1); }, {"guess", "zebra.png", "--guess-pairs"});
  EXPECT_EQ(open(1, {.accept_guessed_pairs = true}).size(), 1);
}

TEST_F(Datasets, ColoursAreClasses) {
  add("a.png", {255, 255, 255, 0, 0, 0, 0, 128, 0}, 3);
  EXPECT_EQ(open(3).class_map()->describe(), "0 -> class 0, #008000 -> class 1, 255 -> class 2");
}

TEST_F(Datasets, JpegMasksAreThresholded) {
  Floats mask(40);
  std::fill(mask.begin() + 13, mask.end(), 255);
  add("a.jpg", mask);
  for (float& value : mask) value /= 255;
  EXPECT_EQ(floats_of(open(1).sample(0).target), mask);
}

TEST_F(Datasets, FaultsAreFoundBeforeTheFirstStep) {
  add("a.png", {0, 0});
  EXPECT_TRUE(warns(open(1), "constant"));
  save_row(folder_ / "images" / "b.png", {1, 2});
  expect_error([&] { open(1); }, {"unpaired", "b.png", "--skip-unpaired"});
  EXPECT_TRUE(warns(open(1, {.skip_unpaired = true}), "b.png"));
  save_row(folder_ / "masks" / "b.png", {0});
  expect_error([&] { open(1); }, {"b.png", "1x1", "1x2"});
  expect_error([&] { open_images(folder_.path(), {}); }, {"no images", "images, masks"});
}

TEST_F(Datasets, WarnsOfASliverOfSixteenBits) {
  add("a.png", {0, 255});
  save(folder_ / "images" / "a.png", Tensor({1, 2, 1}, {-1, 1}), {.class_map = ClassMap::parse("300,900")});
  EXPECT_TRUE(warns(open(1), "300 to 900"));
  EXPECT_FALSE(warns(open(1, {.preparation = {.std = {0.01}}}), "sliver"));
}

TEST_F(Datasets, ValueTargetsAreScaledButNotStandardised) {
  add("a.png", {51, 255});
  const Sample sample = open(1, {.preparation = {.mean = {0.2F}}, .masks = false}).sample(0);
  EXPECT_EQ(floats_of(sample.input), (Floats{0, 0}));
  EXPECT_EQ(floats_of(sample.target), (Floats{0.2F, 1}));
}

TEST_F(Datasets, ArraysHoldLabelsProbabilitiesOrAScalar) {
  const auto target_of = [](const Tensor& targets, const Layout& layout, bool masks) {
    const Dataset set(images_of(Tensor({2, 1, 1, 1}), {}), images_of(targets, layout),
                      {.target = layout, .masks = masks});
    return floats_of(set.sample(1).target);
  };
  EXPECT_EQ(target_of(Tensor({2}, {0, 2}), {.rank = 2, .channels = 3}, true), (Floats{0, 0, 1}));
  EXPECT_EQ(target_of(Tensor({2, 1, 1, 1}, {0.5, 0.25}), {.channels = 1}, true), Floats{0.25});
  EXPECT_EQ(target_of(Tensor({}, Floats{7}), {.rank = 0}, false), Floats{7});
  expect_error([&] { target_of(Tensor({2, 1, 1, 1}, {0.5, 3}), {.channels = 1}, true); }, {"--loss mse"});
  expect_error([&] { target_of(Tensor({3, 1, 1, 1}), {.channels = 1}, true); }, {"2 images", "3 targets"});
}

TEST_F(Datasets, SizesShareABatchAndPaddingDoesNotCount) {
  add("a.png", {0, 255});
  add("b.png", {255, 0, 255});
  add("c.png", {255, 0});
  const Dataset set = open(1);
  const Sample batch = collate({set.sample(0), set.sample(1)}, {1, 4}, whole({1, 4}));
  EXPECT_EQ(batch.input.shape(), (Shape{2, 1, 4, 1}));
  EXPECT_EQ(floats_of(batch.weight), (Floats{1, 1, 0, 0, 1, 1, 1, 0}));
  EXPECT_FALSE(collate({set.sample(1)}, {1, 3}, {{0, 1}, {1, 2}}).weight);
  EXPECT_EQ(batches_of_one_size(set, 4), (std::vector<std::vector<int64_t>>{{0, 2}, {1}}));
  EXPECT_EQ(floats_of(open(1, {.preparation = {.resize = {1, 4}}}).sample(0).target), (Floats{0, 0, 1, 1}));
}

TEST_F(Datasets, AnyStepCanBeMadeAgainAndEpochsTakeEverySampleOnce) {
  write_synthetic_cells(folder_.path(), 7, 32, 1);
  Augmentation augmentation = Augmentation::parse("flip,rotate,noise");
  augmentation.crop = {16, 16};
  const TrainingBatches batches(open(1), 3, augmentation, 4);
  std::multiset<int64_t> seen;
  for (int64_t step = 3; step < 6; ++step) std::ranges::copy(batches.indices(step), std::inserter(seen, seen.end()));
  EXPECT_EQ(seen, (std::multiset<int64_t>{0, 1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(batches.indices(5).size(), 1);
  EXPECT_NE(batches.indices(0), batches.indices(3));
  const TrainingBatches again(open(1, {.cache_bytes = 0}), 3, augmentation, 4);
  EXPECT_EQ(collate(again.samples(4)).input.read(), collate(batches.samples(4)).input.read());
}

TEST_F(Datasets, ASplitSharesNoSample) {
  write_synthetic_cells(folder_.path(), 10, 32, 1);
  const auto [training, validation] = open(1).split(0.2, 3);
  EXPECT_EQ(validation.size(), 2);
  std::set<std::string> names;
  for (const Dataset& part : {training, validation}) {
    for (int64_t index = 0; index < part.size(); ++index) EXPECT_TRUE(names.insert(part.name(index)).second);
  }
  EXPECT_EQ(names.size(), 10);
}

}  // namespace
}  // namespace ortrain::data
