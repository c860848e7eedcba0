// Tiled TIFF, plain, cloud-optimised or OME's; BigTIFF when the result may pass 4 GiB.
#include <algorithm>

#include "data/formats/encoders.h"
#include "data/formats/geotiff.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

int64_t tile_side(int64_t side) { return std::min(kBandRows, round_up(side, 16)); }

class TiffWriter {
 public:
  // A page has `samples` of the picture's channels.
  TiffWriter(AtomicFile& file, const Picture& picture, int64_t samples, bool has_pyramid)
      : target_(file.target()),
        picture_(picture),
        samples_(samples),
        tile_rows_(tile_side(picture.shape[1])),
        tile_columns_(tile_side(picture.shape[2])),
        tiff_(file.temporary(), stored_bytes() > (has_pyramid ? 2 : 3) * kGiB ? "w8" : "w") {
    require(tiff_.get() != nullptr);
  }

  TIFF* get() const { return tiff_.get(); }

  void require(bool done) const {
    if (done) return;
    fail("cannot write '{}': {}. The disk may be full: free some space or write elsewhere.", target_.string(),
         tiff_.problem());
  }

  void describe(const Shape& shape) const {
    const bool integers = picture_.type.is_integer();
    const bool is_reduced = shape != picture_.shape;
    if (is_reduced) set(TIFFTAG_SUBFILETYPE, FILETYPE_REDUCEDIMAGE);
    set(TIFFTAG_IMAGELENGTH, shape[1]);
    set(TIFFTAG_IMAGEWIDTH, shape[2]);
    set(TIFFTAG_TILELENGTH, tile_rows_);
    set(TIFFTAG_TILEWIDTH, tile_columns_);
    set(TIFFTAG_SAMPLESPERPIXEL, samples_);
    set(TIFFTAG_BITSPERSAMPLE, 8 * picture_.type.bytes);
    set(TIFFTAG_SAMPLEFORMAT, integers ? SAMPLEFORMAT_UINT : SAMPLEFORMAT_IEEEFP);
    set(TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG);
    set(TIFFTAG_PHOTOMETRIC, picture_.is_colour ? PHOTOMETRIC_RGB : PHOTOMETRIC_MINISBLACK);
    // Floats hardly shrink, and would cost more time than predicting them.
    set(TIFFTAG_COMPRESSION, integers ? COMPRESSION_ADOBE_DEFLATE : COMPRESSION_NONE);
    if (integers) set(TIFFTAG_ZIPQUALITY, 3);
    if (!picture_.is_colour && samples_ > 1) {
      const std::vector<uint16_t> bands(samples_ - 1, EXTRASAMPLE_UNSPECIFIED);
      TIFFSetField(get(), TIFFTAG_EXTRASAMPLES, static_cast<int>(bands.size()), bands.data());
    }
    if (!picture_.palette.empty()) describe_palette();
    if (picture_.no_data) write_no_data(tiff_, *picture_.no_data);
    if (picture_.placement && !is_reduced) write_geo_tags(tiff_, *picture_.placement);
  }

  void describe_axes() const {
    require(TIFFSetField(get(), TIFFTAG_IMAGEDESCRIPTION, ome_xml(picture_, samples_).c_str()) == 1);
  }

  void write_band(const Region& band, int64_t first_channel, const Fetch& fetch) const {
    // Several tiles are fetched at once, as their rows lie together.
    const int64_t step =
        tile_columns_ * std::max<int64_t>(1, 4 * kMiB / (tile_rows_ * tile_columns_ * picture_.pixel_bytes()));
    const int64_t pixel_bytes = samples_ * picture_.type.bytes;
    for (int64_t start = 0; start < band[2].end; start += step) {
      const Region part = {band[1], intersect(Range{start, start + step}, band[2])};
      const std::vector<uint8_t> pixels = some_channels(fetch({band[0], part[0], part[1], band[3]}), picture_,
                                                        {first_channel, first_channel + samples_});
      for (int64_t x = part[1].begin; x < part[1].end; x += tile_columns_) {
        const Region place = {{part[0].begin, part[0].begin + tile_rows_}, {x, x + tile_columns_}};
        std::vector<uint8_t> tile(element_count(place) * pixel_bytes);
        copy_box(intersect(place, part), pixels.data(), part, tile.data(), place, pixel_bytes);
        require(TIFFWriteTile(get(), tile.data(), x, part[0].begin, 0, 0) >= 0);
      }
    }
  }

  void write_page(const Level& level, int64_t page, int64_t first_channel) const {
    Region band = whole(level.shape);
    band[0] = {page, page + 1};
    for (int64_t y = 0; y < level.shape[1]; y += tile_rows_) {
      band[1] = {y, std::min(y + tile_rows_, level.shape[1])};
      write_band(band, first_channel, level.fetch);
    }
  }

 private:
  int64_t stored_bytes() const {
    const Shape& shape = picture_.shape;
    return shape[0] * round_up(shape[1], tile_rows_) * round_up(shape[2], tile_columns_) * picture_.pixel_bytes();
  }

  void set(uint32_t tag, int64_t value) const { require(TIFFSetField(get(), tag, static_cast<uint32_t>(value)) == 1); }

  void describe_palette() const {
    std::array<std::array<uint16_t, 256>, 3> map{};
    for (size_t index = 0; index < picture_.palette.size(); ++index) {
      for (int c = 0; c < 3; ++c) map[c][index] = picture_.palette[index][c] * 257;
    }
    set(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_PALETTE);
    TIFFSetField(get(), TIFFTAG_COLORMAP, map[0].data(), map[1].data(), map[2].data());
  }

  std::filesystem::path target_;
  Picture picture_;
  int64_t samples_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  TiffFile tiff_;
};

class TiffEncoder final : public Encoder {
 public:
  TiffEncoder(AtomicFile& file, const Picture& picture)
      : writer_(file, picture, picture.shape[3], false),
        shape_(picture.shape),
        // Plain TIFF has no words for time, or for the size of a pixel in depth.
        needs_ome_(picture.frames > 1 || (picture.placement && picture.placement->frame != WorldPlace::Frame::none &&
                                          !picture.lies_on_a_map())) {}

  void encode(const Region& band, const Fetch& fetch) override {
    if (band[1].begin == 0) writer_.describe(shape_);
    if (band[0].begin == 0 && band[1].begin == 0 && needs_ome_) writer_.describe_axes();
    writer_.write_band(band, 0, fetch);
    if (band[1].end == shape_[1]) writer_.require(TIFFWriteDirectory(writer_.get()) == 1);
  }

  void finish() override { writer_.require(TIFFFlush(writer_.get()) == 1); }

 private:
  TiffWriter writer_;
  Shape shape_;
  bool needs_ome_;
};

}  // namespace

std::unique_ptr<Encoder> tiff_encoder(AtomicFile& file, const Picture& picture) {
  return std::make_unique<TiffEncoder>(file, picture);
}

// All directories come first, then their tables of tiles, then the tiles from the smallest level to the largest.
void write_cloud_optimised_tiff(AtomicFile& file, const Picture& picture, const std::vector<Level>& levels) {
  const TiffWriter writer(file, picture, picture.shape[3], true);
  TIFF* tiff = writer.get();
  for (const Level& level : levels) {
    writer.describe(level.shape);
    writer.require(TIFFDeferStrileArrayWriting(tiff) == 1 && TIFFWriteCheck(tiff, 1, "tiles") == 1 &&
                   TIFFWriteDirectory(tiff) == 1);
  }
  for (tdir_t level = 0; level < levels.size(); ++level)
    writer.require(TIFFSetDirectory(tiff, level) == 1 && TIFFForceStrileArrayWriting(tiff) == 1);
  for (auto level = static_cast<tdir_t>(levels.size()); level-- > 0;) {
    writer.require(TIFFSetDirectory(tiff, level) == 1);
    writer.write_page(levels[level], 0, 0);
    writer.require(TIFFFlush(tiff) == 1);
  }
}

// A page for each channel, with its smaller levels in directories below it.
void write_ome_tiff(AtomicFile& file, const Picture& picture, const std::vector<Level>& levels) {
  const int64_t samples = picture.is_colour ? 3 : 1;
  const TiffWriter writer(file, picture, samples, true);
  const std::vector<uint64_t> below(levels.size() - 1);
  for (int64_t page = 0; page < picture.shape[0]; ++page) {
    for (int64_t channel = 0; channel < picture.shape[3]; channel += samples) {
      if (page == 0 && channel == 0) writer.describe_axes();
      if (!below.empty()) TIFFSetField(writer.get(), TIFFTAG_SUBIFD, static_cast<int>(below.size()), below.data());
      for (const Level& level : levels) {
        writer.describe(level.shape);
        writer.write_page(level, page, channel);
        writer.require(TIFFWriteDirectory(writer.get()) == 1);
      }
    }
  }
  writer.require(TIFFFlush(writer.get()) == 1);
}

}  // namespace ortrain::data
