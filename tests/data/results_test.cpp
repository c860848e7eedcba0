// Results keep their source's place and kind.
#include <algorithm>
#include <cmath>

#include "runtime/error.h"
#include "tests/data/pictures.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

std::string bytes_of(const std::vector<double>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(double)};
}

class Results : public ::testing::Test {
 protected:
  Image written(const char* name, const Tensor& values, const OutputOptions& options, const Layout& layout = {}) const {
    save(folder_ / name, values, options);
    return open_one(folder_ / name, layout);
  }

  static OutputOptions values_at(WorldPlace place) {
    return {.rendering = Rendering::values, .placement = std::make_shared<WorldPlace>(std::move(place))};
  }

  ScratchFolder folder_;
};

TEST_F(Results, AMapKeepsItsCornerAtAnyScale) {
  using Tags = std::vector<WorldPlace::GeoTag>;
  for (const Tags& tags : {Tags{{33550, bytes_of({10, 10, 0})}, {33922, bytes_of({2, 0, 0, 520, 900, 0})}},
                           Tags{{34264, bytes_of({10, 0, 0, 500, 0, -10, 0, 900, 0, 0, 0, 0, 0, 0, 0, 1})}}}) {
    const Image source = written("a.tif", Tensor({4, 4, 1}), values_at({.geo_tags = tags}));
    const Affine half = written("b.tif", Tensor({2, 1, 1}), OutputOptions{}.like(source, {2, 4})).placement->affine();
    EXPECT_EQ(half({-0.5, -0.5, 0}), (Triple{500, 900, 0}));
    EXPECT_EQ(half.spacing(), (Triple{40, 20, 1}));
  }
}

TEST_F(Results, SpacingAndTimeSurviveEveryFormatThatHasThem) {
  OutputOptions options = values_at({.frame = WorldPlace::Frame::spacing,
                                     .file_affine = Grid{{0.5, 0.25, 2}}.within({}),
                                     .unit = "micrometer",
                                     .grid = {{2, 2, 1}}});
  options.frames = 2;
  const Tensor values = random_tensor({6, 5, 4, 2}, 1);
  for (const char* name : {"a.tif", "a.ome.tif", "a.ome.zarr", "a.nii.gz"}) {
    const Image image = written(name, values, options, {.rank = 5});
    EXPECT_EQ(image.placement->spacing(3), (std::vector{2.0, 0.5, 1.0})) << name;
    EXPECT_EQ(image.placement->unit, "micrometer") << name;
    EXPECT_EQ(open_images(folder_ / name, {.rank = 5}).at(1).open().stored.read(),
              values.cropped({{3, 6}, {0, 5}, {0, 4}, {0, 2}}))
        << name;
  }
}

TEST_F(Results, PyramidsAverageValuesAndPickLabels) {
  Tensor stripes({3, 1101, 1});
  for (int64_t i = 0; i < stripes.size(); ++i) stripes.floats()[i] = i % 1101 % 2 == 0 ? 3 : -1;
  EXPECT_EQ(written("a.ome.zarr", stripes, {.rendering = Rendering::values}).stored.read(), stripes);
  const auto level = [&](const char* number) {
    write_file(folder_ / "a.ome.zarr" / number / ".zattrs", R"({"_ARRAY_DIMENSIONS": ["c", "y", "x"]})");
    return open_one(folder_ / "a.ome.zarr" / number).stored.read();
  };
  EXPECT_EQ(level("2").shape(), (Shape{1, 276, 1}));
  EXPECT_EQ(std::pair(level("1").at(0), level("1").at(550)), std::pair(1.0, 3.0));
  save(folder_ / "a.ome.zarr", stripes, {});
  EXPECT_EQ(level("1"), Tensor::filled({2, 551, 1}, 255));
  EXPECT_EQ(written("a.ome.tif", stripes, {.rendering = Rendering::values}).stored.read(), stripes);
}

TEST_F(Results, AMapIsCloudOptimised) {
  const Tensor values = random_tensor({300, 1100, 1}, 1);
  EXPECT_EQ(written("a.tif", values, values_at({.geo_tags = {{33550, bytes_of({1, 1, 0})}}})).stored.read(), values);
  TIFFSetWarningHandler(nullptr);
  TIFF* tiff = TIFFOpen((folder_ / "a.tif").c_str(), "r");
  std::vector<uint64_t> directories;
  std::vector<uint64_t> tiles;
  for (bool more = true; more; more = TIFFReadDirectory(tiff) == 1) {
    directories.push_back(TIFFCurrentDirOffset(tiff));
    tiles.insert(tiles.begin(), TIFFGetStrileOffset(tiff, 0));
  }
  TIFFClose(tiff);
  ASSERT_EQ(directories.size(), 3);
  directories.insert(directories.end(), tiles.begin(), tiles.end());
  EXPECT_TRUE(std::ranges::is_sorted(directories));
}

TEST_F(Results, OnlyAnEarlierResultIsReplacedByAStore) {
  fs::create_directories(folder_ / "a.zarr");
  write_file(folder_ / "a.zarr" / ".zattrs", R"({"multiscales": []})");
  expect_error([&] { save(folder_ / "a.zarr", Tensor({1, 1, 1})); }, {"a.zarr", "exists"});
}

TEST_F(Results, NoDataStaysNoData) {
  const Image source{.stored = Raster(Tensor({1, 3, 1}, {5, -9999, 5})), .no_data = -9999};
  const Raster logits(Tensor({1, 3, 1}, {-1, 1, 1}));
  for (const Rendering rendering : {Rendering::mask, Rendering::values}) {
    const OutputOptions options = OutputOptions{.rendering = rendering}.like(source, {1, 1});
    write_all(logits, *over_source(create_image(folder_ / "a.tif", logits.shape(), options), source, logits.shape()));
    EXPECT_EQ(floats_of(valid_pixels(open_one(folder_ / "a.tif"))), (Floats{1, 0, 1}));
  }
}

TEST_F(Results, IndependentLabelsGetAChannelEach) {
  const Tensor logits({1, 2, 2}, {1, 1, -1, -2});
  EXPECT_EQ(floats_of(written("a.tif", logits, {.independent = true}).stored), (Floats{255, 255, 0, 0}));
  EXPECT_NEAR(
      floats_of(written("a.tif", logits, {.rendering = Rendering::probabilities, .independent = true}).stored)[0],
      0.731, 1e-3);
}

TEST_F(Results, APictureIsClampedOnlyOnRequest) {
  const Tensor values({1, 3, 1}, {-1, 0, 1});
  expect_error([&] { save(folder_ / "a.png", values); }, {"-1 to 1", "--value-range"});
  EXPECT_TRUE(fs::is_empty(folder_.path()));
  OutputOptions options{.rendering = Rendering::values, .value_range = {{-1, 1}}};
  EXPECT_EQ(floats_of(written("a.png", values, options).stored), (Floats{0, 128, 255}));
  for (const char* name : {"a.png", "a.tif"})
    EXPECT_EQ(floats_of(written(name, values, options.like({.full_scale = 65535}, {})).stored),
              (Floats{0, 32768, 65535}));
}

}  // namespace
}  // namespace ortrain::data
