// From files to the samples of a step: what is read when, what is held, and what is drawn.
#include <atomic>
#include <bit>
#include <cmath>
#include <set>
#include <thread>

#include "data/formats/cache.h"
#include "data/raster/warp.h"
#include "data/sampling/batches.h"
#include "tests/data/datasets.h"

namespace ortrain::data {
namespace {

Raster coded(const Shape& shape, Coding::Type type) {
  const Coding coding{type, type == Coding::Type::f32 ? 1.F : 200.F};
  return {shape, coding, [=](const Region& region, void* elements) {
            auto* to = static_cast<char*>(elements);
            for_each_run(region, shape, [&](int64_t first, int64_t count) {
              for (int64_t i = first; i < first + count; ++i) {
                const uint64_t bits = type == Coding::Type::f32 ? std::bit_cast<uint32_t>(uniform(1, i)) : mix(i);
                to = std::copy_n(reinterpret_cast<const char*>(&bits), coding.bytes(), to);
              }
            });
          }};
}

TEST(Narrow, ViewsKeepTheCodingAndGiveWhatFloatsWould) {
  for (const auto type : {Coding::Type::u8, Coding::Type::u16, Coding::Type::i16}) {
    for (const int64_t channels : {1, 3, 5}) {
      const auto chain = [](const Raster& source) {
        const Raster turned = reoriented(window(source, {{-3, 40}, {2, 50}}, Fill::constant), {1, 0, 2}, {0});
        return joined_channels({held(turned), channels_of(turned, {0, 0})});
      };
      const Raster narrow = coded({37, 41, channels}, type);
      EXPECT_EQ(chain(narrow).coding(), narrow.coding());
      EXPECT_EQ(chain(narrow).read(), chain(Raster(narrow.read())).read());
    }
  }
}

TEST(Warp, InterpolatesAsTheDefinitionDoesInEveryCoding) {
  const Warp warp{.extent = {9, 21}, .matrix = {{{0.8, -0.3}, {0.4, 1.1}}}, .centre = {15.3, 20.6}};
  for (const auto type : {Coding::Type::u8, Coding::Type::u16, Coding::Type::i16, Coding::Type::f32}) {
    for (const int64_t channels : {1, 3, 5}) {
      const Raster image = coded({32, 44, channels}, type);
      const Tensor source = image.read();
      const Tensor linear = warped(image, warp, Fill::reflect, Interpolation::linear).read();
      const Tensor nearest = warped(image, warp, Fill::reflect, Interpolation::nearest).read();
      for (int64_t i = 0; i < linear.size(); ++i) {
        const int64_t y = i / channels / 21 - 4, x = i / channels % 21 - 10;
        const double row = 15.3 + 0.8 * y - 0.3 * x, column = 20.6 + 0.4 * y + 1.1 * x;
        const auto at = [&](double r, double c) {
          return source.at((int64_t(r) * 44 + int64_t(c)) * channels + i % channels);
        };
        const auto along = [&](double r) {
          return std::lerp(at(r, column), at(r, column + 1), column - std::floor(column));
        };
        ASSERT_NEAR(linear.at(i), std::lerp(along(row), along(row + 1), row - std::floor(row)),
                    image.coding().bytes() == 2 ? 3e-3 : 1e-5);
        const auto is_tie = [](double place) { return std::abs(place - std::floor(place) - 0.5) < 1e-3; };
        ASSERT_TRUE(is_tie(row) || is_tie(column) || nearest.at(i) == at(row + 0.5, column + 0.5));
      }
    }
  }
}

TEST(Augment, MirroringAfterAWarpIsThatOfTheWarpedImage) {
  const Raster volume = coded({3, 12, 12, 1}, Coding::Type::u8);
  for (uint64_t key = 0; key < 8; ++key) {
    const Raster warped = augmented({volume, volume}, Augmentation::parse("rotate,shift"), false, key).input;
    const Tensor expected = augmented({warped, warped}, Augmentation::parse("flip,rot90"), false, key).input.read();
    const Tensor got =
        augmented({volume, volume}, Augmentation::parse("rotate,shift,flip,rot90"), false, key).input.read();
    for (int64_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got.at(i), expected.at(i), 1e-4) << key;
  }
}

TEST(Augment, EveryKindChangesTheImageAndGivesTheSameByRegion) {
  const Raster volume = coded({9, 40, 33, 3}, Coding::Type::u8);
  for (const char* list :
       {"tilt=40", "elastic=0.08", "blur=3", "hue=0.3", "gamma", "brightness", "contrast", "noise"}) {
    const Raster image = augmented({volume, volume}, Augmentation::parse(list), true, 2).input;
    const Tensor all = image.read();
    EXPECT_NE(all, volume.read()) << list;
    for (const Region& part : {Region{{2, 3}, {9, 31}, {17, 18}, {1, 3}}, Region{{4, 9}, {39, 40}, {0, 33}, {0, 3}}})
      EXPECT_EQ(augmented({volume, volume}, Augmentation::parse(list), true, 2).input.read(part), all.cropped(part))
          << list;
  }
}

TEST(Augment, FurtherInputsMoveWithTheImageAtAnyResolution) {
  // A ramp is its own interpolation, so the small one must be the mean of the large one's pixels.
  const Raster large = counting({64, 64, 1});
  const auto halved = [](const Raster& image) {
    const Tensor values = image.read();
    const int64_t width = values.shape()[1];
    Tensor half({values.shape()[0] / 2, width / 2, 1});
    for (int64_t i = 0; i < values.size(); ++i)
      half.floats()[i / width / 2 * (width / 2) + i % width / 2] += values.floats()[i] / 4;
    return half;
  };
  for (const char* list : {"flip,rot90", "rotate,zoom,flip,rot90"}) {
    Augmentation wanted = Augmentation::parse(list);
    wanted.crop = {8, 12};
    const auto steer = [](const Region& crop, const Shape&) {
      return Region{{21, 21 + crop[0].size()}, {24, 24 + crop[1].size()}};
    };
    for (uint64_t key = 0; key < 4; ++key) {
      const Sample sample = augmented({.input = large, .target = large, .further = {Raster(halved(large))}}, wanted,
                                      false, key, {.steer = steer});
      const Tensor got = sample.further[0].read(), expected = halved(sample.input);
      ASSERT_EQ(got.shape(), expected.shape());
      for (int64_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got.at(i), expected.at(i), 0.01) << list;
    }
  }
}

TEST(Augment, NoiseWithoutAnAmountFollowsEachChannel) {
  const Raster zeros = constant({64, 64, 2}, 0);
  const Circumstances data{.values = {{.count = 1, .squares = 1e-6}, {.count = 1, .squares = 1e4}}};
  const auto deviations = [&](const char* list) {
    return moments_of(augmented({zeros, zeros}, Augmentation::parse(list), false, 1, data).input);
  };
  EXPECT_NEAR(deviations("noise")[0].deviation(), 1e-4, 1e-5);
  EXPECT_NEAR(deviations("noise")[1].deviation(), 10, 1);
  EXPECT_NEAR(deviations("noise=0.03")[1].deviation(), 0.03, 0.003);
}

TEST(Normalisation, GivesWhatNumpyWould) {
  Tensor values({101, 2});
  for (int64_t i = 0; i < 101; ++i) std::ranges::copy(Floats{1e5F + (i * 37 % 101), -2.F * i}, &values.floats()[2 * i]);
  const Image image{.stored = Raster(values), .integers = false};
  const auto levels = [&](const char* way) { return find_levels(image, {.normalisation = Normalisation::parse(way)}); };
  EXPECT_EQ(levels("percentile=2.5:99").offsets, (Floats{1e5F + 2.5F, -195}));
  EXPECT_EQ(levels("percentile=2.5:99").scales, (Floats{96.5, 193}));
  EXPECT_EQ(levels("zscore").offsets, (Floats{1e5F + 50, -100}));
  EXPECT_FLOAT_EQ(levels("zscore").scales[0], std::sqrt(850.F));
  const Image bytes{.stored = Raster(Tensor({3, 1}, {0, 60, 200})), .full_scale = 256};
  EXPECT_EQ(floats_of(prepare(bytes, {.normalisation = Normalisation::parse("window=50:90")})), (Floats{0, 0.25, 1}));
  expect_error([] { Normalisation::parse("window=9:1"); }, {"LOW:HIGH"});
}

TEST(Cache, ThreadsThatWantOneBlockDecodeItOnceAndTheLimitHolds) {
  std::atomic<int> decoded = 0;
  const auto get = [&](Cache& cache, int64_t key) {
    return cache.get({key}, 4000, [&] { return ++decoded, Block(4000); });
  };
  Cache none(0);
  {
    std::vector<SharedBlock> held(4);
    std::vector<std::jthread> threads;
    for (SharedBlock& block : held) threads.emplace_back([&] { block = get(none, 0); });
  }
  EXPECT_EQ(decoded, 1);
  get(none, 0);
  EXPECT_EQ(decoded, 2);
  Cache two(10000);
  for (const int64_t key : {0, 1, 0, 2, 0, 1}) get(two, key);
  EXPECT_EQ(decoded, 2 + 4);
}

TEST_F(Datasets, APartOfAJpegIsThatPartOfTheWhole) {
  save(folder_ / "a.jpg", random_tensor({203, 251, 3}, 1, 0, 1));
  const Item item = open_images(folder_ / "a.jpg", {}, std::make_shared<Cache>(0)).front();
  const Tensor all = item.open().stored.read();
  for (const Region& part :
       {Region{{0, 9}, {0, 7}, {0, 3}}, Region{{81, 130}, {97, 160}, {1, 2}}, Region{{190, 203}, {240, 251}, {0, 3}}})
    EXPECT_EQ(item.open().stored.read(part), all.cropped(part));
}

TEST_F(Datasets, SamplesReadNothingUntilTheyAreReadAndCropsLetTheirImageGo) {
  for (const char* side : {"images", "masks"}) save(folder_ / side / "a.png", Tensor({64, 64, 1}));
  const auto cache = std::make_shared<Cache>(0);
  Augmentation wanted = Augmentation::parse("rotate,contrast");
  wanted.crop = {8, 8};
  const TrainingBatches batches(open(1, {.cache = cache}), 1, wanted, 0);
  const Sample read = batches.samples(0).front();
  read.input.read({{0, 1}, {0, 8}, {0, 1}});
  std::filesystem::remove_all(folder_ / "images");
  const Sample unread = batches.samples(0).front();
  EXPECT_EQ(read.input.read(), Tensor({8, 8, 1}));
  expect_error([&] { unread.input.read(); }, {"a.png"});
}

TEST_F(Datasets, ResidentBytesFollowTheCache) {
  for (int number = 0; number < 3; ++number) add(std::to_string(number) + ".png", Floats(1000));
  EXPECT_EQ(open(1).resident_bytes(), 6000);
  EXPECT_GE(open(1, {.cache_bytes = 0}).resident_bytes(2), 4000);
}

// One labelled square in a scene, with one pixel of foreground; and a scene with no label at all.
class Scenes : public ::testing::Test {
 protected:
  static Dataset open() {
    Tensor labels = Tensor::filled({2, 200, 200, 1}, 255);
    for (int64_t i = 0; i < 100; ++i) labels.floats()[(150 + i / 10) * 200 + 30 + i % 10] = i == 55 ? 1 : 0;
    return {images_of(Tensor(labels.shape()), {}),
            images_of(labels, {}),
            {.target = {.channels = 1}, .ignore_label = "255"}};
  }
  static float sum(const Raster& raster) { return static_cast<float>(moments_of(raster)[0].sum); }
};

TEST_F(Scenes, EveryCropHoldsALabel) {
  Augmentation wanted = Augmentation::parse("rot90");
  wanted.crop = {6, 9};
  const TrainingBatches batches(open(), 8, wanted, 3, {.per_epoch = 5});
  EXPECT_EQ(batches.per_epoch(), 5);
  std::set<Floats> seen;
  for (int64_t step = 0; step < 10; ++step) {
    EXPECT_EQ(batches.indices(step), std::vector<int64_t>(8, 0));
    for (const Sample& sample : batches.samples(step)) {
      ASSERT_GT(sum(sample.weight), 0);
      seen.insert(floats_of(sample.weight));
    }
  }
  EXPECT_GT(seen.size(), 30);
  EXPECT_EQ(TrainingBatches(open(), 1, wanted, 3, {.labelled_only = false}).per_epoch(), 2);
}

TEST_F(Scenes, AShareOfTheCropsIsCentredOnTheForeground) {
  const TrainingBatches batches(open(), 200, {.crop = {5, 5}}, 3, {.per_epoch = 1, .foreground = 0.3F});
  float centred = 0;
  for (const Sample& sample : batches.samples(0)) centred += floats_of(sample.target)[12];
  EXPECT_NEAR(centred / 200, 0.3, 0.08);
  expect_error([] { TrainingBatches(open(), 1, {}, 3, {.foreground = 0.5}); }, {"--crop"});
}

TEST(Denoising, ValidationGetsFixedNoiseOnlyIfTheTargetsAreTheImages) {
  const Tensor clean = random_tensor({2, 32, 32, 1}, 1);
  const auto noise_in = [&](const Tensor& targets) {
    const Dataset set(images_of(clean, {}), images_of(targets, {}), {.target = {.channels = 1}, .masks = false});
    const Dataset noisy = with_noise_of(set, Augmentation::parse("noise=0.5,flip"), set);
    EXPECT_EQ(noisy.sample(1).input.read(), noisy.scoring_sample(1).input.read());
    return noisy.sample(1).input.read() != set.sample(1).input.read();
  };
  EXPECT_TRUE(noise_in(clean));
  EXPECT_FALSE(noise_in(random_tensor(clean.shape(), 2)));
}

}  // namespace
}  // namespace ortrain::data
