// One directory of a TIFF: how it stores its pixels, and their decoding.
#pragma once

#include "data/formats/tiff_sums.h"
#include "data/raster/image.h"

namespace ortrain::data {

// A block is a tile, a strip, or a part of a long strip, of one plane.
struct Directory {
  uint64_t offset = 0;
  int64_t depth = 1;
  int64_t height = 0;
  int64_t width = 0;
  int channels = 0;       // Without alpha, and of colour.
  int block_samples = 0;  // Numbers for each pixel of a stored block.
  int bits = 0;
  NumberType type;  // In a stored block. Odd numbers of bits are unpacked to the next size.
  uint16_t photometric = 0;
  uint16_t compression = 0;
  uint16_t orientation = 0;
  bool tiled = false;
  bool planar = false;
  bool is_supported = false;
  bool is_extra = false;  // Marked as a smaller level, a thumbnail or a mask.
  bool inverted = false;  // Zero is white.
  bool as_rgba = false;   // A colour space that libtiff converts for us.
  bool bare = false;      // `offset` is that of its pixels, which have no directory of their own.
  int64_t strip_rows = 0;
  int64_t block_depth = 1;
  int64_t block_rows = 0;
  int64_t block_columns = 0;

  // Of the current directory. Alpha is kept if there are `channels` with it.
  static Directory describe(const TiffFile& tiff, int64_t channels);
  void require_readable(const std::filesystem::path& path) const;

  int planes() const { return planar ? channels : 1; }
  Shape shape() const { return {depth, height, width, channels}; }
  // Of a decoded block.
  Shape block_shape() const { return {block_depth, block_rows, block_columns, channels / planes()}; }
  int64_t block_bytes() const { return element_count(block_shape()) * type.coding().bytes(); }
  int64_t blocks() const {
    return ceil_div(depth, block_depth) * ceil_div(height, block_rows) * ceil_div(width, block_columns) * planes();
  }
  int64_t row_bytes() const { return block_columns * block_samples * type.bytes; }
  bool is_packed() const { return bits != 8 * type.bytes; }
  bool is_lossy() const;
  float largest() const { return type.is_integer() && bits <= 16 ? static_cast<float>((1 << bits) - 1) : 1; }
};

// Empty unless it has one, of at most 8 bits.
std::vector<Colour> palette_of(const TiffFile& tiff, const Directory& directory);

// Decodes blocks of one file, for one thread at a time. The file is open only during a call.
class BlockDecoder {
 public:
  // Blocks that the file leaves out, as GDAL's may, are all `absent`.
  BlockDecoder(std::filesystem::path path, float absent, std::shared_ptr<TiffSums> sums)
      : path_(std::move(path)), absent_(absent), sums_(std::move(sums)) {}

  // `index` is the block's number along the depth, the rows and the columns.
  Block decode(const Directory& directory, int plane, const Shape& index);

 private:
  void require(bool done) const;
  void select(const InputFile& file, uint64_t offset);
  std::optional<Block> read_stored(const InputFile& file, const Directory& directory, int plane, const Shape& corner);
  void read_lines(const Directory& directory, int plane, int64_t y, Block& block);
  void read_rgba(const Directory& directory, int64_t y, int64_t x, Block& block) const;

  std::filesystem::path path_;
  float absent_;
  std::shared_ptr<TiffSums> sums_;
  std::optional<TiffFile> tiff_;
  std::optional<uint64_t> selected_;                 // The directory that `tiff_` is open at.
  std::pair<int64_t, int64_t> next_line_ = {-1, 0};  // Plane and row.
};

}  // namespace ortrain::data
