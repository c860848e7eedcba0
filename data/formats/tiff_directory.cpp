#include "data/formats/tiff_directory.h"

#include <algorithm>
#include <cstring>

#include "data/formats/jpeg2000.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

constexpr int64_t kLongStripBytes = 4 * kMiB;  // Longer strips are decoded a part at a time.
constexpr int64_t kMostBlockBytes = kGiB;
constexpr uint16_t kAperioYcbcr = 33003;
constexpr uint16_t kAperioRgb = 33005;
constexpr uint32_t kGeoKeys = 34735;

bool is_jpeg2000(const Directory& directory) {
  return (directory.compression >= kAperioYcbcr && directory.compression <= kAperioRgb) ||
         directory.compression == COMPRESSION_JP2000;
}

bool is_cmyk(const Directory& directory) {
  return directory.photometric == PHOTOMETRIC_SEPARATED && directory.block_samples >= 4 && !directory.as_rgba &&
         directory.type.kind == NumberType::Kind::unsigned_integer && (directory.bits == 8 || directory.bits == 16);
}

bool is_plain(const Directory& directory) {
  return directory.photometric <= PHOTOMETRIC_PALETTE || is_cmyk(directory) || is_jpeg2000(directory) ||
         (directory.photometric == PHOTOMETRIC_YCBCR && directory.compression == COMPRESSION_JPEG && !directory.planar);
}

bool ends_in_alpha(const TiffFile& tiff, uint16_t photometric) {
  uint16_t count = 0;
  const uint16_t* kinds = nullptr;
  if (TIFFGetField(tiff.get(), TIFFTAG_EXTRASAMPLES, &count, &kinds) == 1 && count == 1 &&
      kinds[0] != EXTRASAMPLE_UNSPECIFIED)
    return true;
  // OpenCV does not say what follows the blue. On a map that is a band of its own, such as infrared.
  return photometric == PHOTOMETRIC_RGB && tiff.field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL, 1) == 4 &&
         tiff.other_field(kGeoKeys, TIFF_SHORT).second == 0;
}

NumberType number_type(const TiffFile& tiff, int bits) {
  using Kind = NumberType::Kind;
  const auto format = tiff.field<uint16_t>(TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT);
  if (format == SAMPLEFORMAT_UINT || format == SAMPLEFORMAT_VOID) {
    return {Kind::unsigned_integer, bits <= 16 || bits % 8 == 0 ? (bits + 7) / 8 : 0};
  }
  if (bits % 8 != 0 || format > SAMPLEFORMAT_IEEEFP) return {.bytes = 0};
  return {format == SAMPLEFORMAT_INT ? Kind::signed_integer : Kind::real, bits / 8};
}

double stored_block_bytes(const Directory& directory) {
  return static_cast<double>(directory.block_depth) * static_cast<double>(directory.block_rows) *
         static_cast<double>(directory.row_bytes());
}

void choose_blocks(const TiffFile& tiff, Directory& result) {
  result.strip_rows = std::min<int64_t>(tiff.field<uint32_t>(TIFFTAG_ROWSPERSTRIP, UINT32_MAX), result.height);
  result.block_depth = result.tiled ? tiff.field<uint32_t>(TIFFTAG_TILEDEPTH, 1) : 1;
  result.block_rows = result.tiled ? tiff.field<uint32_t>(TIFFTAG_TILELENGTH, 0) : result.strip_rows;
  result.block_columns = result.tiled ? tiff.field<uint32_t>(TIFFTAG_TILEWIDTH, 0) : result.width;
  if (!result.tiled && !result.as_rgba && !is_jpeg2000(result) && stored_block_bytes(result) > kLongStripBytes)
    result.block_rows = std::max<int64_t>(1, kMiB / result.row_bytes());
}

Block unpacked(const Block& packed, const Directory& directory) {
  const int64_t count = directory.block_columns * directory.block_samples;
  const int64_t stride = ceil_div(count * directory.bits, 8);
  const std::string_view bytes(reinterpret_cast<const char*>(packed.data()), packed.size());
  Block result(packed.size());
  for (int64_t index = 0; index < packed.size() / directory.type.bytes; ++index) {
    const int64_t bit = index / count * stride * 8 + index % count * directory.bits;
    const uint64_t value =
        number_at(bytes, bit / 8, 3, true) >> (24 - directory.bits - bit % 8) & ((1 << directory.bits) - 1);
    std::memcpy(result.data() + index * directory.type.bytes, &value, directory.type.bytes);
  }
  return result;
}

// Turns inks into light, and white zeros into black ones.
template <typename Number>
void to_light(const Directory& directory, Block& block) {
  const std::span values(reinterpret_cast<Number*>(block.data()), block.size() / sizeof(Number));
  const auto most = static_cast<uint32_t>(directory.largest());
  for (Number& value : values) value = most - value;
  for (size_t at = 0; is_cmyk(directory) && at < values.size(); at += directory.block_samples) {
    for (size_t c = 0; c < 3; ++c) values[at + c] = uint32_t{values[at + c]} * values[at + 3] / most;
  }
}

// From the numbers that a block stores to the channels that are read.
Block finished(Block block, const Directory& directory) {
  if (directory.is_packed() && !is_jpeg2000(directory)) block = unpacked(block, directory);
  block = directory.type.converted(std::move(block));
  const int size = directory.type.coding().bytes();
  if (directory.inverted || is_cmyk(directory))
    size == 1 ? to_light<uint8_t>(directory, block) : to_light<uint16_t>(directory, block);
  const int64_t kept = directory.block_shape().back() * size;
  const int64_t stored = int64_t{directory.block_samples} * size;
  if (kept == stored) return block;
  Block result(directory.block_bytes());
  for (int64_t pixel = 0; pixel < result.size() / kept; ++pixel)
    std::copy_n(block.data() + pixel * stored, kept, result.data() + pixel * kept);
  return result;
}

}  // namespace

Directory Directory::describe(const TiffFile& tiff, int64_t channels) {
  const int samples = tiff.field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL, 1);
  Directory result{
      .offset = TIFFCurrentDirOffset(tiff.get()),
      .depth = tiff.field<uint32_t>(TIFFTAG_IMAGEDEPTH, 1),
      .height = tiff.field<uint32_t>(TIFFTAG_IMAGELENGTH, 0),
      .width = tiff.field<uint32_t>(TIFFTAG_IMAGEWIDTH, 0),
      .bits = tiff.field<uint16_t>(TIFFTAG_BITSPERSAMPLE, 1),
      .photometric = tiff.field<uint16_t>(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK),
      .compression = tiff.field<uint16_t>(TIFFTAG_COMPRESSION, COMPRESSION_NONE),
      .orientation = tiff.field<uint16_t>(TIFFTAG_ORIENTATION, ORIENTATION_TOPLEFT),
      .tiled = TIFFIsTiled(tiff.get()) != 0,
      .planar = tiff.field<uint16_t>(TIFFTAG_PLANARCONFIG, 0) == PLANARCONFIG_SEPARATE,
      .is_extra = (tiff.field<uint32_t>(TIFFTAG_SUBFILETYPE, 0) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) != 0};
  if (result.photometric == PHOTOMETRIC_MASK) result.photometric = PHOTOMETRIC_MINISBLACK;
  result.channels =
      samples > 1 && samples != channels && ends_in_alpha(tiff, result.photometric) ? samples - 1 : samples;
  result.block_samples = result.planar ? 1 : samples;
  result.type = number_type(tiff, result.bits);
  if (result.photometric == PHOTOMETRIC_PALETTE) result.channels = 1;
  if (is_cmyk(result)) result.channels = 3;
  // Only a number with a largest value can count down from it.
  result.inverted = result.photometric == PHOTOMETRIC_MINISWHITE &&
                    result.type.kind == NumberType::Kind::unsigned_integer && result.bits <= 16;
  char refusal[1024] = "";
  const bool has_codec = is_jpeg2000(result) ? result.type.is_integer() && result.bits <= 16 && result.depth == 1
                                             : TIFFIsCODECConfigured(result.compression) != 0;
  result.is_supported = result.type.is_supported() && has_codec && (result.depth == 1 || result.tiled) &&
                        (is_plain(result) || (result.depth == 1 && TIFFRGBAImageOK(tiff.get(), refusal) != 0));
  if (result.is_supported && !is_plain(result)) {
    result.as_rgba = true;
    result.planar = false;
    result.channels = 3;
    result.block_samples = 4;
    result.bits = 8;
    result.type = {};
  }
  choose_blocks(tiff, result);
  return result;
}

void Directory::require_readable(const std::filesystem::path& path) const {
  if (!is_supported) {
    fail(
        "'{}' is a kind of TIFF that cannot be read ({} bits, compression {}, colour space {}{}). Save it as pages of "
        "grey or RGB with deflate or LZW.",
        path.string(), bits, compression, photometric, depth > 1 ? text(", a depth of {} planes", depth) : "");
  }
  if (std::min({depth, height, width, block_depth, block_rows, row_bytes()}) < 1) fail_damaged(path, "it has no size");
  if (stored_block_bytes(*this) > kMostBlockBytes || static_cast<double>(height) * width * depth * channels > 0x1p48) {
    fail(
        "'{}' is damaged or too large: its header claims {}x{} pixels in blocks of {}x{}. Save it with tiles under 1 "
        "GiB.",
        path.string(), height, width, block_rows, block_columns);
  }
}

bool Directory::is_lossy() const {
  return compression == COMPRESSION_JPEG || compression == COMPRESSION_OJPEG || compression == kAperioYcbcr;
}

std::vector<Colour> palette_of(const TiffFile& tiff, const Directory& directory) {
  std::array<const uint16_t*, 3> map{};
  if (directory.photometric != PHOTOMETRIC_PALETTE || directory.type.coding().type != Coding::Type::u8 ||
      TIFFGetField(tiff.get(), TIFFTAG_COLORMAP, &map[0], &map[1], &map[2]) != 1) {
    return {};
  }
  std::vector<Colour> palette(size_t{1} << directory.bits);
  // Some programs store 8 bits in the 16.
  const bool wide =
      std::ranges::any_of(map, [&](const uint16_t* c) { return *std::max_element(c, c + palette.size()) > 255; });
  for (size_t index = 0; index < palette.size(); ++index) {
    for (int c = 0; c < 3; ++c) palette[index][c] = map[c][index] >> (wide ? 8 : 0);
  }
  return palette;
}

Block BlockDecoder::decode(const Directory& directory, int plane, const Shape& index) {
  const InputFile file(path_);
  const Shape corner = {index[0] * directory.block_depth, index[1] * directory.block_rows,
                        index[2] * directory.block_columns};
  if (std::optional<Block> stored = read_stored(file, directory, plane, corner))
    return finished(std::move(*stored), directory);
  Block block(directory.block_bytes());
  fill(block, directory.type.coding(), absent_);
  return block;
}

void BlockDecoder::require(bool done) const {
  if (!done) fail_damaged(path_, tiff_->problem().empty() ? "its pixels are incomplete" : tiff_->problem());
}

void BlockDecoder::select(const InputFile& file, uint64_t offset) {
  if (selected_ != offset) {
    selected_.reset();
    tiff_.emplace(file, offset);
    require(tiff_->get() != nullptr);
    selected_ = offset;
    next_line_ = {-1, 0};
  }
  tiff_->read_from(file);
  tiff_->forget_problem();
}

std::optional<Block> BlockDecoder::read_stored(const InputFile& file, const Directory& directory, int plane,
                                               const Shape& corner) {
  const auto [z, y, x] = std::tuple(corner[0], corner[1], corner[2]);
  Block block(static_cast<int64_t>(stored_block_bytes(directory)));
  if (directory.bare) {
    file.read(static_cast<int64_t>(directory.offset) + y * directory.row_bytes(), block.data(),
              std::min(directory.block_rows, directory.height - y) * directory.row_bytes());
    return block;
  }
  select(file, directory.offset);
  TIFF* tiff = tiff_->get();
  if (directory.photometric == PHOTOMETRIC_YCBCR && directory.compression == COMPRESSION_JPEG && !directory.as_rgba &&
      tiff_->field<int>(TIFFTAG_JPEGCOLORMODE, 0) != JPEGCOLORMODE_RGB) {
    TIFFSetField(tiff, TIFFTAG_JPEGCOLORMODE, JPEGCOLORMODE_RGB);
  }
  const uint32_t index = directory.tiled ? TIFFComputeTile(tiff, x, y, z, plane) : TIFFComputeStrip(tiff, y, plane);
  const uint64_t bytes = TIFFGetStrileByteCount(tiff, index);
  require(tiff_->problem().empty());
  if (bytes == 0) return std::nullopt;
  const auto packed = [&] {
    const uint64_t offset = TIFFGetStrileOffset(tiff, index);
    require(bytes <= file.size() && offset <= file.size() - bytes);
    return file.bytes_at(static_cast<int64_t>(offset), static_cast<int64_t>(bytes));
  };
  if (is_jpeg2000(directory)) {
    return decode_jpeg2000(path_, packed(), {directory.block_rows, directory.block_columns, directory.block_samples},
                           directory.type.bytes,
                           directory.compression == kAperioYcbcr || directory.photometric == PHOTOMETRIC_YCBCR);
  }
  if (directory.as_rgba) {
    read_rgba(directory, y, x, block);
  } else if (directory.block_depth > 1) {
    // By itself libtiff would decode the first plane alone.
    require(TIFFReadFromUserBuffer(tiff, index, packed().data(), static_cast<tmsize_t>(bytes), block.data(),
                                   block.size()) == 1);
  } else if (!directory.tiled && directory.block_rows != directory.strip_rows) {
    read_lines(directory, plane, y, block);
  } else {
    require((directory.tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip)(tiff, index, block.data(), block.size()) >
            0);
  }
  require(tiff_->problem().empty());
  if (!sums_->hold(*tiff_, file, index, block)) fail_damaged(path_, "the checksum of a tile or strip is wrong");
  return block;
}

// Compressed rows can only be reached from the start of their strip, or from the last one read.
void BlockDecoder::read_lines(const Directory& directory, int plane, int64_t y, Block& block) {
  const int64_t stride = TIFFScanlineSize(tiff_->get());
  require(stride > 0 && stride <= directory.row_bytes());
  int64_t line = y / directory.strip_rows * directory.strip_rows;
  if (next_line_.first == plane && next_line_.second <= y) line = std::max(line, next_line_.second);
  if (directory.compression == COMPRESSION_NONE) line = y;
  for (; line < std::min(y + directory.block_rows, directory.height); ++line) {
    require(TIFFReadScanline(tiff_->get(), block.data() + std::max<int64_t>(0, line - y) * stride, line, plane) == 1);
  }
  next_line_ = {plane, line};
}

void BlockDecoder::read_rgba(const Directory& directory, int64_t y, int64_t x, Block& block) const {
  char refusal[1024] = "";
  TIFFRGBAImage converter;
  if (TIFFRGBAImageBegin(&converter, tiff_->get(), 1, refusal) == 0) fail_damaged(path_, refusal);
  converter.req_orientation = converter.orientation;
  converter.row_offset = static_cast<int>(y);
  converter.col_offset = static_cast<int>(x);
  const Region place = {{0, directory.block_rows}, {0, directory.block_columns}};
  const Region present = intersect(place, whole({directory.height - y, directory.width - x}));
  std::vector<uint32_t> pixels(element_count(present));
  const bool done = TIFFRGBAImageGet(&converter, pixels.data(), present[1].end, present[0].end) == 1;
  TIFFRGBAImageEnd(&converter);
  require(done);
  copy_box(present, pixels.data(), present, block.data(), place, sizeof(uint32_t));
}

}  // namespace ortrain::data
