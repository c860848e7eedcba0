#include <cmath>
#include <set>

#include "data/sampling/augment.h"
#include "data/sampling/prefetch.h"
#include "runtime/error.h"
#include "tests/data/pictures.h"

namespace ortrain::data {
namespace {

TEST(Raster, WindowsFillAsNumpyPadsDo) {
  const auto around = [](Fill fill) { return floats_of(window(Raster(Tensor({3}, {1, 2, 3})), {{-4, 5}}, fill)); };
  EXPECT_EQ(around(Fill::reflect), (Floats{1, 2, 3, 2, 1, 2, 3, 2, 1}));
  EXPECT_EQ(around(Fill::nearest), (Floats{1, 1, 1, 1, 1, 2, 3, 3, 3}));
  EXPECT_EQ(around(Fill::wrap), (Floats{3, 1, 2, 3, 1, 2, 3, 1, 2}));
  EXPECT_EQ(around(Fill::constant), (Floats{0, 0, 0, 0, 1, 2, 3, 0, 0}));
  EXPECT_EQ(floats_of(window(counting({2, 2}), {{5, 6}}, Fill::constant)), (Floats{0, 0}));
}

TEST(Raster, ResizingInterpolatesAndAverages) {
  const Raster row(Tensor({4, 1}, {0, 4, 8, 12}));
  EXPECT_EQ(floats_of(resized(row, {8}, Interpolation::linear)), (Floats{0, 1, 3, 5, 7, 9, 11, 12}));
  EXPECT_EQ(floats_of(resized(row, {2}, Interpolation::nearest)), (Floats{4, 12}));
  EXPECT_NEAR(floats_of(resized(row, {2}, Interpolation::linear))[0], (0.75 * 4 + 0.25 * 8) / 1.75, 1e-6);
  expect_error([&] { resized(row, {2, 2}, Interpolation::linear); }, {"resize", "2x2"});
}

TEST(Raster, ARegionOfAChainOfViewsIsThatPartOfTheWhole) {
  const Raster source(random_tensor({330, 290, 3}, 1));
  const Raster turned =
      augmented({source, source}, Augmentation::parse("rotate=90,zoom,flip,noise,contrast"), false, 3).input;
  const Raster chain = padded(resized(transposed(turned, {1, 0, 2}), {400, 250}, Interpolation::linear), {432, 256});
  const Tensor all = chain.read();
  for (const Region& region : {Region{{390, 432}, {7, 256}, {1, 3}}, Region{{5, 6}, {9, 10}, {0, 3}}}) {
    EXPECT_EQ(chain.read(region), all.cropped(region));
  }
}

TEST(Raster, ViewsAskForLittleAtATime) {
  int64_t most = 0;
  const Raster huge({2048, 2048, 1}, [&](const Region& region, float* to) {
    most = std::max(most, element_count(region));
    std::fill_n(to, element_count(region), 2.F);
  });
  EXPECT_EQ(floats_of(resized(huge, {4, 4}, Interpolation::nearest)), Floats(16, 2));
  EXPECT_LE(most, 1 << 18);
}

TEST(Preparation, AdaptsChannelsAndStandardises) {
  const Image colour{.name = "a.png", .stored = Raster(Tensor({1, 2, 3}, {255, 0, 0, 51, 51, 51})), .full_scale = 255};
  EXPECT_EQ(floats_of(prepare(colour, {.channels = 1})), (Floats{0.299F, 0.2F}));
  const Image grey{.stored = Raster(Tensor({1, 1, 1}, {255})), .full_scale = 255};
  EXPECT_EQ(floats_of(prepare(grey, {.channels = 3, .mean = {0, 0.5, 1}, .std = {0.5}})), (Floats{2, 1, 0}));
  expect_error([&] { prepare(colour, {.channels = 5}); }, {"a.png", "3 channels", "5"});
  expect_error([&] { prepare(colour, {.mean = {1, 2}}); }, {"--mean"});
}

TEST(Preparation, RefusesOrReplacesMissingValues) {
  const Image image{.name = "a.tif", .stored = Raster(Tensor({2, 1}, {NAN, 3})), .integers = false};
  expect_error([&] { prepare(image, {}).read(); }, {"a.tif", "NaN"});
  EXPECT_EQ(floats_of(prepare(image, {.replace_nan = -1})), (Floats{-1, 3}));
}

TEST(Augment, FlipsAndTurnsGiveAllEightSymmetries) {
  const auto outcomes = [](const char* list, const Shape& shape) {
    std::set<Floats> seen;
    for (uint64_t key = 0; key < 64; ++key) {
      const Sample sample = augmented({counting(shape), counting(shape)}, Augmentation::parse(list), true, key);
      EXPECT_EQ(sample.input.read(), sample.target.read());
      EXPECT_EQ(sample.input.shape(), shape);
      seen.insert(floats_of(sample.input));
    }
    return seen;
  };
  EXPECT_EQ(outcomes("rot90", {2, 2, 1}), (std::set<Floats>{{0, 1, 2, 3}, {1, 3, 0, 2}, {3, 2, 1, 0}, {2, 0, 3, 1}}));
  EXPECT_EQ(outcomes("hflip", {2, 2, 1}), (std::set<Floats>{{0, 1, 2, 3}, {1, 0, 3, 2}}));
  EXPECT_EQ(outcomes("flip,rot90", {2, 2, 1}).size(), 8);
  EXPECT_EQ(outcomes("rot90", {2, 3, 1}).size(), 2);
  EXPECT_EQ(outcomes("flip", {2, 2, 2, 1}).size(), 8);
}

TEST(Augment, ImageAndMaskWarpTogether) {
  Tensor stripes({48, 48, 1});
  for (int64_t i = 0; i < stripes.size(); ++i) stripes.floats()[i] = (i / 48 / 12 + i % 48 / 16) % 2;
  for (const char* list : {"rotate=40", "shift=0.3,fill=wrap", "shear=30,fill=nearest", "zoom=0.5,rot90"}) {
    Augmentation wanted = Augmentation::parse(list);
    wanted.crop = {24, 32};
    const Sample sample = augmented({Raster(stripes), Raster(stripes)}, wanted, true, 5);
    const Floats image = floats_of(sample.input);
    const Floats mask = floats_of(sample.target);
    ASSERT_EQ(sample.target.shape(), (Shape{24, 32, 1}));
    EXPECT_NE(image, mask) << list;
    for (size_t i = 0; i < mask.size(); ++i)
      ASSERT_TRUE((mask[i] == 0 || mask[i] == 1) && std::abs(mask[i] - image[i]) <= 0.75) << list;
    EXPECT_EQ(image, floats_of(augmented({Raster(stripes), Raster(stripes)}, wanted, true, 5).input));
  }
}

TEST(Augment, PaddingAndConstantFillDoNotCount) {
  const Sample small = augmented({counting({1, 2, 1}), counting({1, 2, 1})}, {.crop = {1, 4}}, true, 0);
  EXPECT_EQ(floats_of(small.input), (Floats{0, 1, 0, 1}));
  EXPECT_EQ(floats_of(small.weight), (Floats{1, 1, 0, 0}));
  const Raster ones = constant({16, 16, 1}, 1);
  const Sample shifted = augmented({ones, ones}, Augmentation::parse("shift=0.5,fill=constant"), true, 1);
  EXPECT_EQ(shifted.weight.read(), shifted.target.read());
  EXPECT_NE(shifted.weight.read(), ones.read());
}

TEST(Augment, LargerTargetsAreCroppedInProportion) {
  const Raster image = counting({8, 8, 1});
  const Sample sample =
      augmented({image, resized(image, {16, 16}, Interpolation::nearest)}, {.crop = {3, 2}}, false, 9);
  EXPECT_EQ(sample.target.read(), resized(sample.input, {6, 4}, Interpolation::nearest).read());
}

TEST(Augment, NoiseHasItsDeviationAndSparesTheTarget) {
  const Raster zeros = constant({64, 64, 1}, 0);
  const Sample sample = augmented({zeros, zeros}, Augmentation::parse("noise=0.5"), false, 2);
  double squares = 0;
  for (float value : floats_of(sample.input)) squares += value * value;
  EXPECT_NEAR(std::sqrt(squares / 4096), 0.5, 0.02);
  EXPECT_EQ(sample.target.read(), zeros.read());
  expect_error([] { Augmentation::parse("flop"); }, {"flop", "rot90"});
  expect_error([] { Augmentation::parse("zoom=nan"); }, {"zoom"});
}

TEST(Prefetcher, KeepsTheOrderOfValuesAndErrors) {
  Prefetcher<int64_t> values(
      [](int64_t index) {
        if (index == 4) fail("four");
        return index;
      },
      2, 6, 3);
  EXPECT_EQ(values.next(), 2);
  EXPECT_EQ(values.next(), 3);
  expect_error([&] { values.next(); }, {"four"});
  EXPECT_EQ(values.next(), 5);
  EXPECT_TRUE(values.done());
}

}  // namespace
}  // namespace ortrain::data
