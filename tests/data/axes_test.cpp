// Files that say what their axes and values mean: OME-TIFF, ImageJ's, tifffile's, Zarr and NIfTI.
#include <cstring>

#include "runtime/error.h"
#include "tests/data/datasets.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

class Axes : public ::testing::Test {
 protected:
  // Pages of one pixel, which holds the page's number.
  fs::path stack(int pages, const std::string& description, int photometric = PHOTOMETRIC_MINISBLACK) const {
    std::vector<TiffRecipe> recipes;
    for (int page = 0; page < pages; ++page)
      recipes.push_back(
          {.height = 1, .width = 1, .photometric = photometric, .description = description.c_str(), .first = page});
    write_tiff(folder_ / "a.tif", recipes);
    return folder_ / "a.tif";
  }

  static std::string ome(const std::string& pixels, const std::string& inside = "<TiffData/>") {
    return text(R"(<OME UUID="u"><Image><Pixels SizeX="1" SizeY="1" {}>{}</Pixels></Image></OME>)", pixels, inside);
  }

  fs::path put(const fs::path& name, const std::string& content) const {
    fs::create_directories((folder_ / "a.zarr" / name).parent_path());
    write_file(folder_ / "a.zarr" / name, content);
    return folder_ / "a.zarr";
  }

  ScratchFolder folder_;
};

TEST_F(Axes, OmeSaysWhichPagesAreChannelsDepthAndTime) {
  const fs::path file = stack(12, ome(R"(DimensionOrder="XYZCT" SizeZ="3" SizeC="2" SizeT="2" PhysicalSizeX="0.5" )"
                                      R"(PhysicalSizeY="250" PhysicalSizeYUnit="nm" PhysicalSizeZ="2")"));
  const ImageSet volumes = open_images(file, {.rank = 5});
  ASSERT_EQ(volumes.size(), 2);
  EXPECT_EQ(floats_of(volumes[1].open().stored), (Floats{6, 9, 7, 10, 8, 11}));
  const std::vector<double> spacing = volumes[0].open().placement->spacing(3);
  EXPECT_EQ(Floats(spacing.begin(), spacing.end()), (Floats{2, 0.25, 0.5}));
  EXPECT_EQ(floats_of(open_images(file, {.bands = {1}}).at(4).open().stored), Floats{10});
  expect_error([&] { open_images(file, {.bands = {2}}); }, {"band 3", "has 2"});
}

TEST_F(Axes, OmePlanesMayLieInAnyOrderButInOneFile) {
  EXPECT_EQ(
      floats_of(open_one(stack(2, ome(R"(SizeC="2")", R"(<TiffData IFD="1"/><TiffData IFD="0" FirstC="1"/>)"))).stored),
      (Floats{1, 0}));
  const std::string elsewhere = R"(<TiffData IFD="0"/><TiffData FirstC="1"><UUID FileName="b.tif">v</UUID></TiffData>)";
  expect_error([&] { open_one(stack(1, ome(R"(SizeC="2")", elsewhere))); }, {"other files", "bfconvert"});
  expect_error([&] { open_one(stack(2, ome(R"(SizeZ="4000000" SizeT="4000000")"))); }, {"claims", "2 pages"});
}

TEST_F(Axes, ThreeMeasurementsAreNotTurnedGrey) {
  expect_error([&] { prepare(open_one(stack(3, ome(R"(SizeC="3")"))), {.channels = 1}); }, {"3 channels", "--bands"});
}

TEST_F(Axes, TimeIsDepthOnlyOnRequest) {
  const fs::path film = stack(4, "ImageJ=1\nimages=4\nframes=4\n");
  expect_error([&] { open_images(film, {.rank = 5}); }, {"time", "--axes tyx"});
  EXPECT_EQ(open_images(film, {.rank = 5, .axes = AxisOrder::tyx}).at(0).shape, (Shape{4, 1, 1, 1}));
  EXPECT_EQ(open_images(film, {}).size(), 4);
}

TEST_F(Axes, TifffilesAxesAreNamedOrFitTheModelOrAreRefused) {
  EXPECT_EQ(floats_of(open_one(stack(6, R"({"shape": [2, 3, 1, 1], "axes": "CZYX"})"), {.rank = 5}).stored),
            (Floats{0, 3, 1, 4, 2, 5}));
  const fs::path unnamed = stack(6, R"({"shape": [3, 2, 1, 1]})");
  EXPECT_EQ(open_images(unnamed, {.rank = 5, .channels = 2}).at(0).shape, (Shape{3, 1, 1, 2}));
  expect_error([&] { open_images(unnamed, {.rank = 5, .channels = 1}); }, {"3x2x1x1", "axes"});
  write_tiff(folder_ / "b.tif",
             std::vector<TiffRecipe>(2, {.height = 3, .width = 5, .description = R"({"shape": [2, 3, 5]})"}));
  EXPECT_EQ(open_images(folder_ / "b.tif", {.channels = 5}).at(0).shape, (Shape{2, 3, 5}));
}

TEST_F(Axes, AnInvertingLookUpTableChangesNoMeasurement) {
  EXPECT_EQ(floats_of(open_one(stack(1, "ImageJ=1\n", PHOTOMETRIC_MINISWHITE)).stored), Floats{0});
}

TEST_F(Axes, ThumbnailsAndLevelsAreNoPagesButOtherSizesAreRefused) {
  write_tiff(folder_ / "a.tif", {{.height = 2, .width = 3, .subfile = FILETYPE_REDUCEDIMAGE}, {8, 12}, {4, 6}});
  EXPECT_EQ(open_images(folder_ / "a.tif", {.rank = 5}).at(0).shape, (Shape{1, 8, 12, 1}));
  write_tiff(folder_ / "a.tif", {{8, 12}, {7, 11}});
  expect_error([&] { open_one(folder_ / "a.tif"); }, {"differ", "7x11"});
}

TEST_F(Axes, MonaisOrderIsTheTransposeAndResultsAreTurnedBack) {
  const Tensor volume = random_tensor({2, 3, 4, 1}, 1);
  save(folder_ / "a.nii", volume);
  const Image source = open_one(folder_ / "a.nii", {.rank = 5, .axes = AxisOrder::xyz});
  EXPECT_EQ(source.stored.read(), volume.transposed({2, 1, 0, 3}));
  const Shape& shape = source.stored.shape();
  write_all(source.stored, *over_source(create_image(folder_ / "b.nii", shape_in_file(source, shape),
                                                     {.rendering = Rendering::values}),
                                        source, shape));
  EXPECT_EQ(open_one(folder_ / "b.nii", {.rank = 5}).stored.read(), volume);
}

TEST_F(Axes, FormatsThatAreNotReadAreNamed) {
  write_file(folder_ / "scan", std::string(128, '\0') + "DICM");
  expect_error([&] { open_one(folder_ / "scan"); }, {"DICOM", "dcm2niix"});
  write_file(folder_ / "a.czi", "ZISRAWFILE");
  expect_error([&] { open_one(folder_ / "a.czi"); }, {"bioformats2raw"});
}

TEST_F(Axes, ZarrChunksMayBeAbsentTransposedAndBigEndian) {
  put(".zarray",
      R"({"shape": [2, 3], "chunks": [2, 2], "dtype": ">u2", "order": "F", "fill_value": 9, "compressor": null})");
  EXPECT_EQ(floats_of(open_one(put("0.0", "\0\1\0\2\0\3\1\0"s)).stored), (Floats{1, 3, 9, 2, 256, 9}));
  expect_error([&] { floats_of(open_one(put("0.1", "short")).stored); }, {"0.1", "damaged"});
}

TEST_F(Axes, ZarrShardsAreReadByTheirIndex) {
  put("zarr.json", R"({"node_type": "array", "shape": [1, 4], "data_type": "uint8", "fill_value": 7,
    "chunk_grid": {"configuration": {"chunk_shape": [1, 4]}}, "chunk_key_encoding": {"name": "default"},
    "codecs": [{"name": "sharding_indexed", "configuration":
      {"chunk_shape": [1, 2], "codecs": [{"name": "bytes"}], "index_codecs": [{"name": "bytes"}]}}]})");
  const auto shard = [&](uint64_t offset) {
    const uint64_t index[] = {UINT64_MAX, UINT64_MAX, offset, 2};
    return put("c/0/0", "\5\6"s.append(reinterpret_cast<const char*>(index), sizeof index));
  };
  EXPECT_EQ(floats_of(open_one(shard(0)).stored), (Floats{7, 7, 5, 6}));
  expect_error([&] { floats_of(open_one(shard(99)).stored); }, {"outside the shard"});
}

TEST_F(Axes, AZarrStoreKeepsToItselfAndToTheLimits) {
  put(".zgroup", "{}");
  expect_error([&] { open_one(put(".zattrs", R"({"multiscales": [{"datasets": [{"path": "../b"}]}]})")); },
               {"../b", "outside"});
  expect_error([&] { open_one(put(".zattrs", std::string(100, '['))); }, {"nested"});
  expect_error([&] { open_one(put(".zattrs", R"({"multiscales": 5})")); }, {"metadata"});
  expect_error([&] { open_one(put(".zarray", R"({"shape": [900000, 900000], "chunks": [1, 1], "dtype": "|u1"})")); },
               {"2^32 chunks"});
  put(".zarray", R"({"shape": [1, 1], "chunks": [1, 1], "dtype": "|u1"})");
  write_file(folder_ / "other", "x");
  fs::create_symlink(folder_ / "other", folder_ / "a.zarr" / "0.0");
  expect_error([&] { floats_of(open_one(folder_ / "a.zarr").stored); }, {"outside"});
}

// With an affine form whose x, y and z each follow one axis of the file.
void save_placed(const fs::path& file, const Tensor& values, const std::array<float, 12>& rows) {
  constexpr int kAffineCode = 254, kAffineRows = 280;
  save(file, values);
  std::string bytes = content_of(file);
  bytes[kAffineCode] = 1;
  std::memcpy(&bytes[kAffineRows], rows.data(), sizeof rows);
  write_file(file, bytes);
}

TEST_F(Datasets, AMaskIsLaidOverItsImageOrRefused) {
  const Tensor mask({2, 2, 3, 1}, {1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1});
  save_placed(folder_ / "images" / "a.nii", mask, {2, 0, 0, 10, 0, 1, 0, 0, 0, 0, 3, 0});
  // Its rows are the image's columns, backwards, and its slices too run backwards.
  const Tensor turned = reoriented(Raster(mask), {0, 2, 1, 3}, {0, 1}).read();
  save_placed(folder_ / "masks" / "a.nii", turned, {0, -2, 0, 14, 1, 0, 0, 0, 0, 0, -3, 3});
  EXPECT_EQ(open(1, {.input = {.rank = 5}, .target = {.rank = 5}}).sample(0).target.read(), mask);
  EXPECT_EQ(open(1).sample(1).target.read(), slice(Raster(mask), 1).read());
  save_placed(folder_ / "masks" / "a.nii", mask, {2, 0, 0, 14, 0, 1, 0, 0, 0, 0, 3, 0});
  expect_error([&] { open(1); }, {"does not lie over", "--ignore-geometry"});
  EXPECT_EQ(open(1, {.ignore_geometry = true}).size(), 2);
}

TEST_F(Datasets, SpacingResamplesImagesAndMasksAndScoresKeepTheirGrid) {
  for (const char* side : {"images", "masks"})
    save_placed(folder_ / side / "a.nii", Tensor({1, 2, 2, 1}, {0, 1, 1, 0}), {2, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0});
  const Dataset set = open(1, {.preparation = {.spacing = {1}}});
  EXPECT_EQ(set.extent(0), (Shape{2, 4}));
  EXPECT_EQ(set.spacing(0), (std::vector<double>{1, 1}));
  EXPECT_EQ(floats_of(set.sample(0).target), (Floats{0, 0, 1, 1, 1, 1, 0, 0}));
  EXPECT_EQ(set.scoring_sample(0).target.extent(), (Shape{2, 2}));
  add("b.png", {0, 1});
  expect_error([&] { open(1, {.preparation = {.spacing = {1}}}); }, {"b.png", "spacing"});
}

}  // namespace
}  // namespace ortrain::data
