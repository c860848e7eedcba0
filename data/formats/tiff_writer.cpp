// Tiled TIFF, and BigTIFF when the result may pass 4 GiB.
#include <algorithm>
#include <cerrno>

#include "data/formats/encoders.h"
#include "data/formats/tiff_file.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

class TiffEncoder final : public Encoder {
 public:
  TiffEncoder(AtomicFile& file, const Picture& picture)
      : target_(file.target()),
        picture_(picture),
        tile_rows_(std::min(kBandRows, round_up(picture.shape[1], 16))),
        tile_columns_(std::min(kBandRows, round_up(picture.shape[2], 16))),
        pixel_bytes_(picture.shape[3] * picture.type.bytes),
        tiff_(file.temporary(), stored_bytes() > 3 * kGiB ? "w8" : "w") {
    require(tiff_.get() != nullptr);
  }

  void encode(const Region& band, const Fetch& fetch) override {
    if (band[1].begin == 0) describe_page();
    // Several tiles are fetched at once, as their rows lie together.
    const int64_t step = tile_columns_ * std::max<int64_t>(1, 4 * kMiB / TIFFTileSize(tiff_.get()));
    for (int64_t x = 0; x < band[2].end; x += step) {
      const Region part = {band[1], intersect(Range{x, x + step}, band[2])};
      write_tiles(part, fetch({band[0], part[0], part[1], band[3]}));
    }
    if (band[1].end == picture_.shape[1]) require(TIFFWriteDirectory(tiff_.get()) == 1);
  }

  void finish() override { require(TIFFFlush(tiff_.get()) == 1); }

 private:
  int64_t stored_bytes() const {
    const Shape& shape = picture_.shape;
    return shape[0] * round_up(shape[1], tile_rows_) * round_up(shape[2], tile_columns_) * pixel_bytes_;
  }

  void require(bool done) const {
    if (done) return;
    fail("cannot write '{}': {}. The disk may be full: free some space or write elsewhere.", target_.string(),
         tiff_.problem());
  }

  void write_tiles(const Region& part, const std::vector<uint8_t>& pixels) {
    for (int64_t x = part[1].begin; x < part[1].end; x += tile_columns_) {
      const Region place = {{part[0].begin, part[0].begin + tile_rows_}, {x, x + tile_columns_}};
      std::vector<uint8_t> tile(element_count(place) * pixel_bytes_);
      copy_box(intersect(place, part), pixels.data(), part, tile.data(), place, pixel_bytes_);
      require(TIFFWriteTile(tiff_.get(), tile.data(), x, part[0].begin, 0, 0) >= 0);
    }
  }

  void set(uint32_t tag, int64_t value) const {
    require(TIFFSetField(tiff_.get(), tag, static_cast<uint32_t>(value)) == 1);
  }

  void describe_page() const {
    const bool integers = picture_.type.is_integer();
    const bool colour = integers && picture_.shape[3] == 3;
    set(TIFFTAG_IMAGELENGTH, picture_.shape[1]);
    set(TIFFTAG_IMAGEWIDTH, picture_.shape[2]);
    set(TIFFTAG_TILELENGTH, tile_rows_);
    set(TIFFTAG_TILEWIDTH, tile_columns_);
    set(TIFFTAG_SAMPLESPERPIXEL, picture_.shape[3]);
    set(TIFFTAG_BITSPERSAMPLE, 8 * picture_.type.bytes);
    set(TIFFTAG_SAMPLEFORMAT, integers ? SAMPLEFORMAT_UINT : SAMPLEFORMAT_IEEEFP);
    set(TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG);
    set(TIFFTAG_PHOTOMETRIC, colour ? PHOTOMETRIC_RGB : PHOTOMETRIC_MINISBLACK);
    // Floats hardly shrink, and would cost more time than predicting them.
    set(TIFFTAG_COMPRESSION, integers ? COMPRESSION_ADOBE_DEFLATE : COMPRESSION_NONE);
    if (integers) set(TIFFTAG_ZIPQUALITY, 3);
    if (!colour && picture_.shape[3] > 1) {
      const std::vector<uint16_t> bands(picture_.shape[3] - 1, EXTRASAMPLE_UNSPECIFIED);
      TIFFSetField(tiff_.get(), TIFFTAG_EXTRASAMPLES, static_cast<int>(bands.size()), bands.data());
    }
    if (!picture_.palette.empty()) describe_palette();
    if (picture_.placement) tiff_.set_geo_tags(picture_.placement->geo_tags);
  }

  void describe_palette() const {
    std::array<std::array<uint16_t, 256>, 3> map{};
    for (size_t index = 0; index < picture_.palette.size(); ++index) {
      for (int c = 0; c < 3; ++c) map[c][index] = picture_.palette[index][c] * 257;
    }
    set(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_PALETTE);
    TIFFSetField(tiff_.get(), TIFFTAG_COLORMAP, map[0].data(), map[1].data(), map[2].data());
  }

  std::filesystem::path target_;
  Picture picture_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  int64_t pixel_bytes_;
  TiffFile tiff_;
};

}  // namespace

std::unique_ptr<Encoder> tiff_encoder(AtomicFile& file, const Picture& picture) {
  return std::make_unique<TiffEncoder>(file, picture);
}

}  // namespace ortrain::data
