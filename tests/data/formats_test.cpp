#include <gif_lib.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <thread>

#include "data/formats/readers.h"
#include "runtime/error.h"
#include "runtime/random.h"
#include "tests/data/pictures.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

std::string little(uint32_t value, int bytes) {
  return {reinterpret_cast<const char*>(&value), static_cast<size_t>(bytes)};
}

std::string bmp(int width, int height, int bits, int compression, const std::string& table, const std::string& pixels) {
  return "BM" + std::string(8, '\0') + little(54 + table.size(), 4) + little(40, 4) + little(width, 4) +
         little(height, 4) + little(1, 2) + little(bits, 2) + little(compression, 4) + std::string(12, '\0') +
         little(bits <= 8 ? table.size() / 4 : 0, 4) + little(0, 4) + table + pixels;
}

const std::string kThreeColours = little(0, 4) + little(0xff0000, 4) + little(0x00ff00, 4);
const std::string kRunsBmp = bmp(4, 2, 8, 1, kThreeColours, "\4\1\0\0\0\3\2\0\1\0\1\2\0\1"s);
const std::string kColourBmp = bmp(1, 2, 24, 0, "", "\1\2\3\0\4\5\6\0"s);

std::string npy(const std::string& header, const std::string& data) {
  return "\x93NUMPY\1\0"s + little(header.size(), 2) + header + data;
}

const std::string kFortranNpy =
    npy("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 2), }\n", "\0\1\0\2\0\3\xff\xff"s);

std::string exif(int orientation) { return "II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0"s + little(orientation, 4); }

void write_gif(const fs::path& file) {
  const GifColorType colours[] = {{0, 0, 0}, {255, 0, 0}};
  ColorMapObject* map = GifMakeMapObject(2, colours);
  GifFileType* gif = EGifOpenFileName(file.c_str(), false, nullptr);
  GifPixelType pixels[] = {1, 0};
  EGifPutScreenDesc(gif, 3, 1, 1, 0, map);
  EGifPutImageDesc(gif, 1, 0, 2, 1, false, nullptr);
  EGifPutLine(gif, pixels, 2);
  EGifCloseFile(gif, nullptr);
  GifFreeMapObject(map);
}

class Formats : public ::testing::Test {
 protected:
  fs::path file_of(const std::string& content) const {
    std::ofstream(folder_ / "made.png", std::ios::binary) << content;  // The content decides, not the name.
    return folder_ / "made.png";
  }
  Floats stored_in(const std::string& content) const { return floats_of(open_one(file_of(content)).stored); }

  ScratchFolder folder_;
};

TEST_F(Formats, BmpInItsForms) {
  EXPECT_EQ(stored_in(kColourBmp), (Floats{6, 5, 4, 3, 2, 1}));
  EXPECT_EQ(stored_in(bmp(1, -2, 24, 0, "", "\1\2\3\0\4\5\6\0"s)), (Floats{3, 2, 1, 6, 5, 4}));
  EXPECT_EQ(stored_in(bmp(3, 1, 4, 0, kThreeColours, "\x21\x00\0\0"s)), (Floats{2, 1, 0}));
  EXPECT_EQ(stored_in(kRunsBmp), (Floats{2, 0, 1, 2, 1, 1, 1, 1}));
  EXPECT_EQ(stored_in(bmp(1, 1, 16, 3, little(0xf800, 4) + little(0x7e0, 4) + little(0x1f, 4), little(0xf801, 4))),
            (Floats{255, 0, 8}));
  expect_error([&] { stored_in(bmp(900000, 900000, 24, 0, "", "abcd")); }, {"900000x900000"});
}

TEST_F(Formats, GifFrameLiesOnItsScreen) {
  write_gif(folder_ / "a.gif");
  EXPECT_EQ(floats_of(values_of(open_one(folder_ / "a.gif"))), (Floats{0, 0, 0, 1, 0, 0, 0, 0, 0}));
}

TEST_F(Formats, ExifTurnsAJpegUpright) {
  save(folder_ / "a.jpg", random_tensor({8, 16, 1}, 1, 0, 1));
  const Raster stored = open_one(folder_ / "a.jpg").stored;
  const std::string marker = "\xff\xe1\0"s + static_cast<char>(8 + exif(6).size()) + "Exif\0\0"s + exif(6);
  const Item item = open_images(file_of(content_of(folder_ / "a.jpg").insert(2, marker)), {}).front();
  EXPECT_EQ(item.shape, (Shape{16, 8, 1}));
  EXPECT_EQ(item.open().stored.read(), flipped(transposed(stored, {1, 0, 2}), 1).read());
  EXPECT_EQ(floats_of(upright(counting({2, 2, 1}), 8)), (Floats{1, 3, 0, 2}));
}

TEST_F(Formats, TiffInItsForms) {
  const auto values = [&](const TiffRecipe& recipe) {
    write_tiff(folder_ / "a.tif", {recipe});
    return floats_of(open_one(folder_ / "a.tif").stored);
  };
  EXPECT_EQ(values({.height = 1, .width = 2, .samples = 3, .photometric = PHOTOMETRIC_RGB, .planar = true}),
            (Floats{0, 2, 4, 1, 3, 5}));
  EXPECT_EQ(values({.height = 1, .width = 2, .photometric = PHOTOMETRIC_MINISWHITE}), (Floats{255, 254}));
  EXPECT_EQ(values({.height = 1, .width = 2, .bits = 16, .compression = COMPRESSION_LZW}), (Floats{256, 770}));
  EXPECT_EQ(values({.height = 2, .width = 3, .bits = 4}), (Floats{0, 0, 0, 0, 2, 0}));
  EXPECT_EQ(values({.height = 1, .width = 1, .samples = 4, .photometric = PHOTOMETRIC_SEPARATED}),
            (Floats{252, 251, 250}));
}

TEST_F(Formats, TiffPagesAreSamplesOrAVolumeButAPyramidIsOneImage) {
  write_tiff(folder_ / "stack.tif", {{4, 6}, {4, 6}, {4, 6}});
  EXPECT_EQ(open_images(folder_ / "stack.tif", {}).at(2).stem(), "stack_002");
  EXPECT_EQ(open_one(folder_ / "stack.tif", {.rank = 5}).stored.shape(), (Shape{3, 4, 6, 1}));
  write_tiff(folder_ / "pyramid.tif", {{4, 6}, {.height = 2, .width = 3, .subfile = FILETYPE_REDUCEDIMAGE}});
  EXPECT_EQ(open_images(folder_ / "pyramid.tif", {}).size(), 1);
}

TEST_F(Formats, SignedTiffsAreScaledAsUnsignedOnesAre) {
  write_tiff(folder_ / "a.tif", {{.height = 1, .width = 256, .format = SAMPLEFORMAT_INT}});
  EXPECT_EQ(floats_of(values_of(open_one(folder_ / "a.tif")))[128], -128 / 255.F);
  write_tiff(folder_ / "a.tif", {{.height = 1, .width = 1, .bits = 16, .format = SAMPLEFORMAT_INT}});
  EXPECT_EQ(floats_of(values_of(open_one(folder_ / "a.tif"))), Floats{256 / 65535.F});
}

TEST_F(Formats, LaterPagesAreFoundInEitherByteOrderAndInBigTiff) {
  for (const char* mode : {"wl", "wb", "wl8", "wb8"}) {
    write_tiff(folder_ / "a.tif", {{1, 2}, {.height = 1, .width = 2, .photometric = PHOTOMETRIC_MINISWHITE}}, mode);
    EXPECT_EQ(floats_of(open_one(folder_ / "a.tif", {.rank = 5}).stored), (Floats{0, 1, 255, 254})) << mode;
  }
}

TEST_F(Formats, AStackWithOneDirectoryIsReadWhole) {
  const auto stack = [&](const std::string& description) {
    const auto tag = [](int name, int type, int count, int value) {
      return little(name, 2) + little(type, 2) + little(count, 4) + little(value, 4);
    };
    const int size = static_cast<int>(description.size()) + 1;
    constexpr int kEnd = 8 + 2 + 7 * 12 + 4;
    return file_of("II*\0"s + little(8, 4) + little(7, 2) + tag(256, 4, 1, 2) + tag(257, 4, 1, 1) + tag(258, 3, 1, 8) +
                   tag(262, 3, 1, 1) + tag(270, 2, size, kEnd) + tag(273, 4, 1, kEnd + size) + tag(279, 4, 1, 2) +
                   little(0, 4) + description + "\0\1\2\3\4\5\6\7\10"s);
  };
  EXPECT_EQ(floats_of(open_images(stack("ImageJ=1\nimages=4\n"), {}).at(3).open().stored), (Floats{7, 8}));
  EXPECT_EQ(floats_of(open_one(stack("ImageJ=1\nimages=4\nchannels=2\n"), {.rank = 5}).stored),
            (Floats{1, 3, 2, 4, 5, 7, 6, 8}));
  EXPECT_EQ(open_images(stack(R"({"shape": [4, 1, 2], "truncated": true})"), {}).size(), 4);
  expect_error([&] { open_images(stack("ImageJ=1\nimages=5\n"), {}); }, {"5 images"});
}

TEST_F(Formats, ASliceOfANiftiVolumeKeepsItsPlace) {
  constexpr int kSliceSpacing = 88, kQuaternionB = 256, kQuaternionOriginZ = 276, kAffineZ = 320, kAffineOriginZ = 324;
  save(folder_ / "a.nii", Tensor({3, 1, 1, 1}));
  std::string volume = content_of(folder_ / "a.nii");
  for (const auto& [at, value] :
       {std::pair{kSliceSpacing, 2.F}, {kQuaternionB, 1.F}, {kAffineZ, -2.F}, {kAffineOriginZ, 10.F}})
    std::memcpy(&volume[at], &value, sizeof value);
  const Image last = open_images(file_of(volume), {}).back().open();
  save(folder_ / "b.nii", Tensor({1, 1, 1}), {.rendering = Rendering::values, .placement = last.placement});
  const auto real = [header = content_of(folder_ / "b.nii")](int at) {
    return std::bit_cast<float>(static_cast<uint32_t>(number_at(header, at, 4)));
  };
  EXPECT_EQ(real(kQuaternionOriginZ), -4);
  EXPECT_EQ(real(kAffineOriginZ), 6);
}

TEST_F(Formats, AHugeCompressedStripIsReadInPartsAndInAnyOrder) {
  write_tiff(folder_ / "a.tif", {{.height = 6000, .width = 5000, .compression = COMPRESSION_PACKBITS}});
  const Image image = open_one(folder_ / "a.tif");
  EXPECT_LT(open_images(folder_ / "a.tif", {}).front().block_bytes, 6000 * 5000);
  for (const int64_t y : {3000, 5999, 0})
    EXPECT_EQ(image.stored.read({{y, y + 1}, {7, 8}, {0, 1}}).at(0), (y * 5000 + 7) % 251);
}

TEST_F(Formats, NpyInItsForms) {
  EXPECT_EQ(floats_of(open_npy(file_of(kFortranNpy))), (Floats{1, 3, 2, -1}));
  EXPECT_EQ(open_npy(file_of(npy("{'descr': '<f2', 'fortran_order': False, 'shape': ()}", "\0\x3c"s))).read(),
            Tensor({}, Floats{1}));
  expect_error([&] { open_npy(file_of(npy("{'descr': '|O', 'shape': (1,)}", "abcdefgh"))); }, {"objects"});
  expect_error([&] { open_npy(file_of(npy("{'descr': '<f4', 'shape': (9999999999, 9999999999)}", "abcd"))); },
               {"truncated"});
}

TEST_F(Formats, ArraysComeAndGoInTheModelsLayout) {
  const Layout layout{.rank = 4, .permutation = {0, 2, 3, 1}, .channels = 3};
  const Tensor ours = random_tensor({2, 4, 5, 3}, 1);
  write_all(Raster(ours), *create_npy(folder_ / "a.npy", ours.shape(), layout.permutation));
  EXPECT_EQ(open_npy(folder_ / "a.npy").read(), ours.transposed({0, 3, 1, 2}));
  EXPECT_EQ(prepare(open_images(folder_ / "a.npy", layout).at(1).open(), {.mean = {5}, .prepared = true}).read(),
            slice(Raster(ours), 1).read());
  const Image ones = images_of(Tensor::filled({3, 1, 1}, 1), layout).at(0).open();
  EXPECT_EQ(floats_of(prepare(ones, {.mean = {5}, .prepared = false})), Floats(3, -4));
  expect_error([&] { prepare(ones, {.mean = {5}}); }, {"--prepared true"});
  EXPECT_EQ(images_of(Tensor({3, 4, 5}), layout).at(0).shape, (Shape{4, 5, 3}));
  EXPECT_EQ(images_of(Tensor({7, 4, 5}), layout).at(6).shape, (Shape{4, 5, 1}));
  EXPECT_EQ(images_of(Tensor({4, 5}), layout).at(0).shape, (Shape{4, 5, 1}));
  expect_error([&] { images_of(Tensor({4}), layout); }, {"4 axes"});
}

TEST_F(Formats, VolumesKeepTheirValuesAndPlacement) {
  const Tensor volume = random_tensor({3, 5, 4, 2}, 2);
  save(folder_ / "plain.nii", volume);
  std::string spaced = content_of(folder_ / "plain.nii");
  spaced.replace(80, 4, "\0\0\x20\x40"s);  // 2.5 mm along x.
  const Image source = open_one(file_of(spaced), {.rank = 5});
  for (const char* name : {"a.nii.gz", "a.tif", "a.nii"}) {
    save(folder_ / name, volume, {.rendering = Rendering::values, .placement = source.placement});
    EXPECT_EQ(open_one(folder_ / name, {.rank = 5}).stored.read(), volume) << name;
    EXPECT_EQ(open_images(folder_ / name, {}).at(2).open().stored.read(), slice(Raster(volume), 2).read()) << name;
  }
  EXPECT_EQ(content_of(folder_ / "a.nii"), spaced);
}

TEST_F(Formats, GeoTagsAreCarriedOver) {
  const auto place =
      std::make_shared<WorldPlace>(WorldPlace{.geo_tags = {{33550, std::string(24, '@')}, {34737, "WGS 84|\0"s}}});
  save(folder_ / "a.tif", Tensor({2, 2, 1}), {.placement = place});
  const std::vector<WorldPlace::GeoTag> tags = open_one(folder_ / "a.tif").placement->geo_tags;
  ASSERT_EQ(tags.size(), 2);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(tags[i].bytes, place->geo_tags[i].bytes);
}

TEST_F(Formats, TilesMayArriveInAnyOrderFromSeveralThreads) {
  const Raster source = counting({1500, 1450, 1});  // Too large to wait in memory.
  for (const char* name : {"a.tif", "a.npy"}) {
    const auto writer = is_image_name(name)
                            ? create_image(folder_ / name, source.shape(), {.rendering = Rendering::values})
                            : create_npy(folder_ / name, source.shape());
    std::vector<std::jthread> threads;
    for (const Range columns : {Range{0, 300}, Range{300, 1450}}) {
      threads.emplace_back([&, columns] {
        for (const Range rows : {Range{700, 1500}, Range{0, 10}, Range{10, 700}}) {
          const Tensor tile = source.read({rows, columns, {0, 1}});
          writer->write({rows, columns, {0, 1}}, tile.floats().data());
        }
      });
    }
    threads.clear();
    EXPECT_FALSE(fs::exists(folder_ / name));
    writer->finish();
    EXPECT_TRUE(open_one(folder_ / name, {.channels = 1}).stored.read() == source.read()) << name;
  }
}

TEST_F(Formats, AnUnfinishedWriterLeavesNothing) {
  for (const char* name : {"a.png", "a.tif", "a.jpg", "a.nii.gz"}) {
    const Floats rows(300);
    create_image(folder_ / name, {600, 1, 1}, {})->write({{0, 300}, {0, 1}, {0, 1}}, rows.data());
  }
  expect_error([&] { create_image(folder_ / "a.png", {2, 2, 5}, {.rendering = Rendering::values}); },
               {"5 channels", ".tif"});
  EXPECT_TRUE(fs::is_empty(folder_.path()));
}

TEST_F(Formats, MasksHaveTheLabelsOfTheClassMapAndAreVisible) {
  const Tensor logits({1, 3, 3}, {9, 0, 0, 0, 9, 0, 0, 0, 9});
  const auto written = [&](const char* name, const char* classes) {
    save(folder_ / name, logits, {.class_map = ClassMap::parse(classes)});
    return open_one(folder_ / name);
  };
  for (const char* name : {"a.png", "a.tif"}) {
    EXPECT_EQ(floats_of(written(name, "0,127,255").stored), (Floats{0, 127, 255}));
    EXPECT_EQ(floats_of(written(name, "0,300,7").stored), (Floats{0, 300, 7}));
    EXPECT_EQ(floats_of(written(name, "0,#00ff00,255").stored), (Floats{0, 0, 0, 0, 255, 0, 255, 255, 255}));
    EXPECT_EQ(floats_of(written(name, "0,1,2").stored), (Floats{0, 1, 2}));
    EXPECT_EQ(written(name, "0,1,2").palette.at(2), class_colour(2));
  }
  EXPECT_TRUE(save(folder_ / "a.png", Tensor({1, 2, 1}, {-0.1, 0.1}), {}).empty());
  EXPECT_EQ(floats_of(open_one(folder_ / "a.png").stored), (Floats{0, 255}));
  EXPECT_NE(save(folder_ / "a.png", Tensor({1, 2, 1}, {0.1, 0.4}), {.logits = false}).at(0).find("constant"),
            std::string::npos);
}

TEST_F(Formats, ProbabilitiesAndOverlays) {
  save(folder_ / "a.tif", Tensor({1, 1, 2}, {1000, 1000}), {.rendering = Rendering::probabilities});
  EXPECT_EQ(floats_of(open_one(folder_ / "a.tif").stored), (Floats{0.5, 0.5}));
  write_all(Raster(Tensor({1, 2, 1}, {-1, 1})),
            *create_overlay(folder_ / "a.png", {1, 2, 1}, constant({1, 2, 1}, 1), {}));
  EXPECT_EQ(floats_of(open_one(folder_ / "a.png").stored), (Floats{255, 255, 255, 245, 216, 153}));
}

TEST_F(Formats, FilesThatAreCutShortAreRefused) {
  for (const char* name : {"a.png", "a.jpg", "a.tif", "a.npy", "a.nii", "a.nii.gz"}) {
    save(folder_ / name, random_tensor({64, 64, 1}, 1, 0, 1));
    const std::string whole_file = content_of(folder_ / name);
    expect_error([&] { stored_in(whole_file.substr(0, whole_file.size() / 2)); }, {"made.png", "truncated"});
  }
  expect_error([&] { stored_in(""); }, {"empty"});
}

std::string mutated(std::string bytes, uint64_t key) {
  for (uint64_t change = 0; change <= key % 3; ++change) {
    const uint64_t draw = subkey(key, change);
    const size_t at = (draw >> 16) % std::min<size_t>(bytes.size(), 400);
    bytes[at] = draw % 2 == 0 ? static_cast<char>(draw >> 8) : "\0\1\x7f\x80\xff(9,"[(draw >> 8) % 8];
  }
  return key % 7 == 0 ? bytes.substr(0, mix(key) % bytes.size()) : bytes;
}

// Anything but pixels or an Error, such as a crash or another exception, fails this.
TEST_F(Formats, MutatedFilesAreReadOrRefused) {
  std::vector<std::string> seeds = {kRunsBmp, kColourBmp, kFortranNpy};
  for (const char* name : {"a.png", "a.jpg", "a.tif", "a.nii", "a.nii.gz"}) {
    save(folder_ / name, random_tensor({5, 7, 1}, 1, 0, 1));
    seeds.push_back(content_of(folder_ / name));
  }
  write_gif(folder_ / "a.gif");
  write_tiff(folder_ / "a.tif", {{3, 5, 3, 4, PHOTOMETRIC_RGB, COMPRESSION_LZW}, {3, 5, 3, 4, PHOTOMETRIC_RGB}});
  for (const char* name : {"a.gif", "a.tif"}) seeds.push_back(content_of(folder_ / name));
  for (const std::string& seed : seeds) {
    int refused = 0;
    for (uint64_t key = 0; key < 400; ++key) {
      try {
        const Raster values = values_of(open_images(file_of(mutated(seed, key)), {}).back().open());
        values.read(intersect(whole(values.shape()), whole({64, 64, 4})));
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_TRUE(refused > 0 && refused < 400) << seed.substr(0, 4) << refused;
  }
}

TEST(Exif, MutatedBlocksGiveSomeOrientation) {
  for (uint64_t key = 0; key < 2000; ++key) {
    const int orientation = exif_orientation(mutated(exif(6), key));
    ASSERT_TRUE(orientation >= 1 && orientation <= 8);
  }
}

}  // namespace
}  // namespace ortrain::data
