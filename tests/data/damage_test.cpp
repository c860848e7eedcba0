// Where a file has a checksum, no damage gives wrong pixels.
#include <zlib.h>

#include <cmath>

#include "runtime/error.h"
#include "runtime/random.h"
#include "tests/data/pictures.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

class Damage : public ::testing::Test {
 protected:
  // Flips a bit in each of those bytes of `file`, which is `image` or a part of it.
  static void expect_harmless_or_refused(const fs::path& image, const fs::path& file, Range bytes) {
    const std::string sound = content_of(file);
    const Floats pixels = floats_of(open_one(image).stored);
    int refused = 0;
    for (int64_t at = bytes.begin; at < bytes.end; ++at) {
      std::string damaged = sound;
      damaged.at(at) = static_cast<char>(damaged[at] ^ 1 << mix(at) % 8);
      std::ofstream(file, std::ios::binary) << damaged;
      try {
        EXPECT_TRUE(floats_of(open_one(image).stored) == pixels) << file << " at " << at;
      } catch (const Error& error) {
        EXPECT_NE(std::string(error.what()).find("damaged"), std::string::npos) << error.what();
        ++refused;
      }
    }
    EXPECT_GT(refused, 0) << file;
  }

  // Of few values, so that its streams are made of matches, whose lengths damage changes. Of only two
  // neighbouring ones, some damage would leave zlib's sum as it is.
  static Tensor picture() {
    Tensor values({32, 32, 1});
    for (int64_t i = 0; i < values.size(); ++i) {
      const uint64_t level = i / 90 + mix(i) % 3 * 83;
      values.floats()[i] = static_cast<float>(level) / 255;
    }
    return values;
  }

  ScratchFolder folder_;
};

TEST_F(Damage, InAPng) {
  const fs::path file = folder_ / "a.png";
  save(file, picture());
  expect_harmless_or_refused(file, file, {8, std::ssize(content_of(file))});
}

TEST_F(Damage, InTheDeflatedPixelsOfATiff) {
  const fs::path file = folder_ / "a.tif";
  for (const auto& [predictor, order] : {std::pair{PREDICTOR_NONE, FILLORDER_MSB2LSB},
                                         {PREDICTOR_HORIZONTAL, FILLORDER_MSB2LSB},
                                         {PREDICTOR_NONE, FILLORDER_LSB2MSB}}) {
    TIFF* tiff = TIFFOpen(file.c_str(), "w");
    for (const int tag : {TIFFTAG_IMAGELENGTH, TIFFTAG_IMAGEWIDTH, TIFFTAG_ROWSPERSTRIP}) TIFFSetField(tiff, tag, 32);
    TIFFSetField(tiff, TIFFTAG_BITSPERSAMPLE, 8);
    TIFFSetField(tiff, TIFFTAG_COMPRESSION, COMPRESSION_ADOBE_DEFLATE);
    TIFFSetField(tiff, TIFFTAG_PREDICTOR, predictor);
    TIFFSetField(tiff, TIFFTAG_FILLORDER, order);
    std::vector<uint8_t> bytes;
    for (const float value : floats_of(Raster(picture()))) bytes.push_back(std::lround(value * 255));
    TIFFWriteEncodedStrip(tiff, 0, bytes.data(), std::ssize(bytes));
    const auto start = static_cast<int64_t>(TIFFGetStrileOffset(tiff, 0));
    const Range strip{start, start + static_cast<int64_t>(TIFFGetStrileByteCount(tiff, 0))};
    TIFFClose(tiff);
    expect_harmless_or_refused(file, file, strip);
  }
}

TEST_F(Damage, InAGzippedVolumeThoughMoreFollowsItsVoxels) {
  save(folder_ / "a.nii", picture());
  const std::string padded = content_of(folder_ / "a.nii") + std::string(100000, '\0');
  const fs::path file = folder_ / "a.nii.gz";
  gzFile stream = gzopen(file.c_str(), "wb");
  gzwrite(stream, padded.data(), padded.size());
  gzclose(stream);
  // Damage to its header may be refused for other reasons.
  const int64_t size = std::ssize(content_of(file));
  expect_harmless_or_refused(file, file, {size / 2, size});
}

// As zarr 3 writes the pixels 1 to 4.
TEST_F(Damage, InTheChunksOrTheIndexOfAZarrShard) {
  const fs::path store = folder_ / "a.zarr";
  fs::create_directories(store / "c" / "0");
  write_file(store / "zarr.json", R"({"node_type": "array", "shape": [1, 4], "data_type": "uint8", "fill_value": 0,
    "chunk_grid": {"configuration": {"chunk_shape": [1, 4]}}, "chunk_key_encoding": {"name": "default"},
    "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [1, 2],
      "codecs": [{"name": "bytes"}, {"name": "crc32c"}], "index_codecs": [{"name": "bytes"}, {"name": "crc32c"}]}}]})");
  const fs::path shard = store / "c" / "0" / "0";
  std::string bytes =
      "\1\2\122\237\370\3\3\4\124\110\34\2"
      "\0\0\0\0\0\0\0\0\6\0\0\0\0\0\0\0\6\0\0\0\0\0\0\0\6\0\0\0\0\0\0\0\130\233\220\215"s;
  write_file(shard, bytes);
  EXPECT_EQ(floats_of(open_one(store).stored), (Floats{1, 2, 3, 4}));
  expect_harmless_or_refused(store, shard, {0, std::ssize(bytes)});
  // Each chunk is sound, but the index has them the wrong way round.
  std::swap(bytes[12], bytes[28]);
  write_file(shard, bytes);
  expect_error([&] { floats_of(open_one(store).stored); }, {"c/0/0", "checksum of its index"});
}

}  // namespace
}  // namespace ortrain::data
