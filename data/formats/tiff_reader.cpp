// TIFF and BigTIFF, read a tile or a strip at a time through a bounded cache.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>

#include "data/cases/lru_cache.h"
#include "data/formats/readers.h"
#include "data/formats/tiff_file.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

constexpr int64_t kCacheBytes = 24 * kMiB;
constexpr int64_t kLongStripBytes = 4 * kMiB;  // Longer strips are decoded a part at a time.
constexpr int64_t kMostBlockBytes = kGiB;

// How one directory stores its pixels. A block is a tile, a strip, or a part of a long strip, of one plane.
struct Directory {
  uint64_t offset = 0;
  int64_t height = 0;
  int64_t width = 0;
  int channels = 0;       // Without alpha.
  int block_samples = 0;  // Numbers for each pixel of a block.
  int bits = 0;
  NumberType type;  // In a block. Odd numbers of bits are unpacked to the next size.
  uint16_t photometric = 0;
  uint16_t compression = 0;
  uint16_t orientation = 0;
  bool tiled = false;
  bool planar = false;
  bool as_rgba = false;  // A colour space that libtiff converts for us.
  bool bare = false;     // `offset` is that of its pixels, which have no directory of their own.
  int64_t strip_rows = 0;
  int64_t block_rows = 0;
  int64_t block_columns = 0;

  int64_t row_bytes() const { return block_columns * block_samples * type.bytes; }
  int64_t block_bytes() const { return block_rows * row_bytes(); }
  int64_t bytes() const {
    return ceil_div(height, block_rows) * ceil_div(width, block_columns) * (planar ? channels : 1) * block_bytes();
  }
  bool is_packed() const { return bits != 8 * type.bytes; }
  float largest() const { return type.is_integer() && bits <= 16 ? static_cast<float>((1 << bits) - 1) : 1; }
};

bool is_plain(const Directory& directory) {
  return directory.photometric <= PHOTOMETRIC_PALETTE ||
         (directory.photometric == PHOTOMETRIC_YCBCR && directory.compression == COMPRESSION_JPEG && !directory.planar);
}

bool ends_in_alpha(const TiffFile& tiff) {
  uint16_t count = 0;
  const uint16_t* kinds = nullptr;
  return TIFFGetField(tiff.get(), TIFFTAG_EXTRASAMPLES, &count, &kinds) == 1 && count == 1 &&
         kinds[0] != EXTRASAMPLE_UNSPECIFIED;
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

void choose_blocks(const TiffFile& tiff, const std::filesystem::path& path, Directory& result) {
  result.strip_rows = std::min<int64_t>(tiff.field<uint32_t>(TIFFTAG_ROWSPERSTRIP, UINT32_MAX), result.height);
  result.block_rows = result.tiled ? tiff.field<uint32_t>(TIFFTAG_TILELENGTH, 0) : result.strip_rows;
  result.block_columns = result.tiled ? tiff.field<uint32_t>(TIFFTAG_TILEWIDTH, 0) : result.width;
  if (std::min({result.height, result.width, result.block_rows, result.row_bytes()}) < 1)
    fail_damaged(path, "it has no size");
  const auto bytes = [&] { return static_cast<double>(result.block_rows) * static_cast<double>(result.row_bytes()); };
  if (!result.tiled && !result.as_rgba && bytes() > kLongStripBytes) {
    result.block_rows = std::max<int64_t>(1, kMiB / result.row_bytes());
  }
  if (bytes() > kMostBlockBytes || static_cast<double>(result.height) * result.width * result.channels > 0x1p48) {
    fail(
        "'{}' is damaged or too large: its header claims {}x{} pixels in blocks of {}x{}. Save it with tiles under 1 "
        "GiB.",
        path.string(), result.height, result.width, result.block_rows, result.block_columns);
  }
}

Directory describe(const TiffFile& tiff, const std::filesystem::path& path, const ReadOptions& options) {
  const int samples = tiff.field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL, 1);
  Directory result{
      .offset = TIFFCurrentDirOffset(tiff.get()),
      .height = tiff.field<uint32_t>(TIFFTAG_IMAGELENGTH, 0),
      .width = tiff.field<uint32_t>(TIFFTAG_IMAGEWIDTH, 0),
      .channels = samples > 1 && samples != options.channels && ends_in_alpha(tiff) ? samples - 1 : samples,
      .bits = tiff.field<uint16_t>(TIFFTAG_BITSPERSAMPLE, 1),
      .photometric = tiff.field<uint16_t>(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK),
      .compression = tiff.field<uint16_t>(TIFFTAG_COMPRESSION, COMPRESSION_NONE),
      .orientation = tiff.field<uint16_t>(TIFFTAG_ORIENTATION, ORIENTATION_TOPLEFT),
      .tiled = TIFFIsTiled(tiff.get()) != 0,
      .planar = tiff.field<uint16_t>(TIFFTAG_PLANARCONFIG, 0) == PLANARCONFIG_SEPARATE};
  result.block_samples = result.planar ? 1 : samples;
  result.type = number_type(tiff, result.bits);
  if (result.photometric == PHOTOMETRIC_PALETTE) result.channels = 1;
  char refusal[1024] = "";
  if (!result.type.is_supported() || TIFFIsCODECConfigured(result.compression) == 0 ||
      (!is_plain(result) && TIFFRGBAImageOK(tiff.get(), refusal) == 0)) {
    fail(
        "'{}' is a kind of TIFF that cannot be read ({} bits, compression {}, colour space {}). Save it as grey or RGB "
        "with deflate or LZW.",
        path.string(), result.bits, result.compression, result.photometric);
  }
  if (!is_plain(result)) {
    result.as_rgba = true;
    result.planar = false;
    result.channels = 3;
    result.block_samples = 4;
    result.bits = 8;
    result.type = {};
  }
  choose_blocks(tiff, path, result);
  return result;
}

std::vector<Colour> palette_of(const TiffFile& tiff, const Directory& directory) {
  std::array<const uint16_t*, 3> map{};
  if (directory.photometric != PHOTOMETRIC_PALETTE || directory.bits > 16 ||
      directory.type.kind != NumberType::Kind::unsigned_integer ||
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

using Block = std::vector<uint8_t>;

Block unpacked(const Block& packed, const Directory& directory) {
  const int64_t count = directory.block_columns * directory.block_samples;
  const int64_t stride = ceil_div(count * directory.bits, 8);
  const std::string_view bytes(reinterpret_cast<const char*>(packed.data()), packed.size());
  Block result(directory.block_bytes());
  for (int64_t index = 0; index < directory.block_rows * count; ++index) {
    const int64_t bit = index / count * stride * 8 + index % count * directory.bits;
    const uint64_t value =
        number_at(bytes, bit / 8, 3, true) >> (24 - directory.bits - bit % 8) & ((1 << directory.bits) - 1);
    std::memcpy(&result[index * directory.type.bytes], &value, directory.type.bytes);
  }
  return result;
}

class TiffReader {
 public:
  TiffReader(const std::filesystem::path& path, const std::vector<TiffPage>& pages, const ReadOptions& options)
      : path_(path), file_(std::in_place, path), directories_a_page_(std::ssize(pages.front().directories)) {
    for (const TiffPage& page : pages) {
      for (uint64_t offset : page.directories) {
        select(page.bare ? 0 : offset);
        Directory& directory = directories_.emplace_back(describe(*tiff_, path, options));
        if (!page.bare) continue;
        directory.bare = true;
        directory.offset = offset;
        directory.type.big_endian = TIFFIsBigEndian(tiff_->get()) != 0;
      }
    }
    if (!first().bare) select(first().offset);
  }

  const Directory& first() const { return directories_.front(); }
  const TiffFile& tiff() const { return *tiff_; }
  Shape shape() const {
    return {std::ssize(directories_) / directories_a_page_, first().height, first().width,
            first().channels * directories_a_page_};
  }

  // Decodes a file that fits the cache and closes it, so that thousands may be held. Gives the bytes that it keeps.
  int64_t settle() {
    int64_t bytes = 0;
    for (const Directory& directory : directories_) bytes += std::min(directory.bytes(), kCacheBytes + 1);
    if (bytes > kCacheBytes) return kCacheBytes;
    for (int64_t page = 0; page < shape()[0]; ++page) {
      for (int64_t channel = 0; channel < shape()[3]; ++channel) {
        for_each_block(page, channel, whole({first().height, first().width}), [](auto&&...) {});
      }
    }
    tiff_.reset();
    file_.reset();
    return bytes;
  }

  void read(const Region& region, float* to) {
    const std::lock_guard lock(mutex_);
    const Region area = {region[1], region[2]};
    const int64_t channels = region[3].size();
    for (int64_t page = region[0].begin; page < region[0].end; ++page, to += element_count(area) * channels) {
      // Channels that lie in one block are taken together.
      for (int64_t channel = region[3].begin, count = 0; channel < region[3].end; channel += count) {
        const int64_t within = channel % first().channels;
        count = directory_of(page, channel).planar ? 1 : std::min(first().channels - within, region[3].end - channel);
        for_each_block(page, channel, area, [&](const Directory& directory, const Block& block, const Region& place) {
          const int64_t sample = directory.planar ? 0 : within;
          copy(directory, block, place, {sample, sample + count}, area, channels, to + channel - region[3].begin);
        });
      }
    }
  }

 private:
  using Visit = std::function<void(const Directory&, const Block&, const Region& place)>;
  using Key = std::array<int64_t, 4>;  // Directory, plane, row, column.

  static void copy(const Directory& directory, const Block& block, const Region& place, Range samples,
                   const Region& area, int64_t channels, float* to) {
    const Region common = intersect(place, area);
    const bool inverted = directory.photometric == PHOTOMETRIC_MINISWHITE;
    std::vector<float> row(common[1].size() * directory.block_samples);
    for (Region line = common; line[0].begin < common[0].end; ++line[0].begin) {
      directory.type.convert(&block[offset_of(line, place) * directory.block_samples * directory.type.bytes],
                             std::ssize(row), row.data());
      float* pixel = to + offset_of(line, area) * channels;
      for (size_t x = 0; x < row.size(); x += directory.block_samples, pixel += channels) {
        for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
          pixel[sample - samples.begin] = inverted ? directory.largest() - row[x + sample] : row[x + sample];
        }
      }
    }
  }

  const Directory& directory_of(int64_t page, int64_t channel) const {
    return directories_[page * directories_a_page_ + channel / first().channels];
  }

  void for_each_block(int64_t page, int64_t channel, const Region& area, const Visit& visit) {
    const Directory& directory = directory_of(page, channel);
    const int64_t plane = directory.planar ? channel % first().channels : 0;
    const int64_t rows = directory.block_rows;
    const int64_t columns = directory.block_columns;
    for (int64_t y = area[0].begin / rows * rows; y < area[0].end; y += rows) {
      for (int64_t x = area[1].begin / columns * columns; x < area[1].end; x += columns) {
        const Key key = {static_cast<int64_t>(directory.offset), plane, y, x};
        const Block* block = cache_.find(key);
        if (block == nullptr) block = &cache_.insert(key, decode(directory, plane, y, x), directory.block_bytes());
        visit(directory, *block, {{y, y + rows}, {x, x + columns}});
      }
    }
  }

  void require(bool done) const {
    if (!done) fail_damaged(path_, tiff_->problem().empty() ? "its pixels are incomplete" : tiff_->problem());
  }

  void select(uint64_t offset) {
    if (selected_ != offset) {
      selected_.reset();
      tiff_.emplace(*file_, offset);
      require(tiff_->get() != nullptr);
      selected_ = offset;
      next_line_ = {-1, 0};
    }
    tiff_->forget_problem();
  }

  Block decode(const Directory& directory, int64_t plane, int64_t y, int64_t x) {
    if (directory.bare) return read_bare(directory, y);
    select(directory.offset);
    if (directory.as_rgba) return decode_rgba(directory, y, x);
    TIFF* tiff = tiff_->get();
    if (directory.photometric == PHOTOMETRIC_YCBCR &&
        tiff_->field<int>(TIFFTAG_JPEGCOLORMODE, 0) != JPEGCOLORMODE_RGB) {
      TIFFSetField(tiff, TIFFTAG_JPEGCOLORMODE, JPEGCOLORMODE_RGB);
    }
    Block block(directory.block_bytes());
    if (!directory.tiled && directory.block_rows != directory.strip_rows) {
      decode_lines(directory, plane, y, block);
    } else if (const uint32_t index =
                   directory.tiled ? TIFFComputeTile(tiff, x, y, 0, plane) : TIFFComputeStrip(tiff, y, plane);
               TIFFGetStrileByteCount(tiff, index) > 0) {  // GDAL leaves empty blocks out.
      const auto read = directory.tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
      require(read(tiff, index, block.data(), std::ssize(block)) > 0);
    }
    require(tiff_->problem().empty());
    return directory.is_packed() ? unpacked(block, directory) : block;
  }

  Block read_bare(const Directory& directory, int64_t y) const {
    Block block(directory.block_bytes());
    file_->read(static_cast<int64_t>(directory.offset) + y * directory.row_bytes(), block.data(),
                std::min(directory.block_rows, directory.height - y) * directory.row_bytes());
    return block;
  }

  // Compressed rows can only be reached from the start of their strip, or from the last one read.
  void decode_lines(const Directory& directory, int64_t plane, int64_t y, Block& block) {
    const int64_t stride = TIFFScanlineSize(tiff_->get());
    require(stride > 0 && stride <= directory.row_bytes());
    int64_t line = y / directory.strip_rows * directory.strip_rows;
    if (next_line_.first == plane && next_line_.second <= y) line = std::max(line, next_line_.second);
    if (directory.compression == COMPRESSION_NONE) line = y;
    for (; line < std::min(y + directory.block_rows, directory.height); ++line) {
      require(TIFFReadScanline(tiff_->get(), &block[std::max<int64_t>(0, line - y) * stride], line, plane) == 1);
    }
    next_line_ = {plane, line};
  }

  Block decode_rgba(const Directory& directory, int64_t y, int64_t x) const {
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
    Block block(directory.block_bytes());
    copy_box(present, pixels.data(), present, block.data(), place, sizeof(uint32_t));
    return block;
  }

  std::filesystem::path path_;
  std::optional<InputFile> file_;
  std::optional<TiffFile> tiff_;
  std::optional<uint64_t> selected_;  // The directory that `tiff_` is open at.
  int64_t directories_a_page_;
  std::vector<Directory> directories_;
  std::mutex mutex_;
  LruCache<Key, Block> cache_{kCacheBytes};
  std::pair<int64_t, int64_t> next_line_ = {-1, 0};  // Plane and row.
};

// A count such as "channels" in ImageJ's description; 1 if there is none.
int64_t imagej_count(const TiffFile& tiff, std::string_view name) {
  const std::string_view description = tiff.field<const char*>(TIFFTAG_IMAGEDESCRIPTION, "");
  const std::string key = text("\n{}=", name);
  const size_t at = description.find(key);
  if (!description.starts_with("ImageJ=") || at == std::string_view::npos) return 1;
  return std::max<int64_t>(std::strtol(description.data() + at + key.size(), nullptr, 10), 1);
}

// How many images of `values` each the description claims: ImageJ's, or that of a file that tifffile has truncated.
double claimed_images(const TiffFile& tiff, int64_t values) {
  const std::string_view description = tiff.field<const char*>(TIFFTAG_IMAGEDESCRIPTION, "");
  constexpr std::string_view kShape = R"({"shape": [)";
  if (!description.starts_with(kShape) || description.find(R"("truncated": true)") == std::string_view::npos)
    return static_cast<double>(imagej_count(tiff, "images"));
  double all = 1;
  for (const std::string& side :
       split_at(',', description.substr(kShape.size(), description.find(']') - kShape.size())))
    all *= to_number<uint32_t>(side).value_or(1);
  return all / static_cast<double>(values);
}

// Above 4 GB ImageJ writes one directory, and the pixels of all images one after another. Nothing for any other file.
std::vector<TiffPage> bare_pages(const TiffFile& tiff, const std::filesystem::path& path, const ReadOptions& options,
                                 const Shape& image_shape, int64_t channels) {
  const Directory first = describe(tiff, path, options);
  if (first.compression != COMPRESSION_NONE || first.tiled || first.as_rgba) return {};
  const int64_t planes = first.planar ? first.channels : 1;
  const double claimed = claimed_images(tiff, first.height * first.width * first.block_samples * planes);
  const uint64_t start = TIFFGetStrileOffset(tiff.get(), 0);
  const uint64_t size = InputFile(path).size();
  const uint64_t bytes = first.height * ceil_div(first.width * first.block_samples * first.bits, 8) * planes;
  const uint64_t room = start < size ? (size - start) / bytes : 0;
  // Programs that save one slice of a stack often keep its description.
  if (!(claimed >= 2) || room < 2) return {};
  if (claimed > static_cast<double>(room))
    fail_damaged(path, text("it claims {} images, but has room for {}", claimed, room));
  if (planes > 1 || first.is_packed())
    fail("'{}' is a stack with one directory, in a form that cannot be read. Save it with one a page.", path.string());
  std::vector<TiffPage> pages;
  for (int64_t image = 0; image < static_cast<int64_t>(claimed); ++image) {
    if (image % channels == 0) pages.push_back({{}, {image_shape[0], image_shape[1], 0}, true});
    pages.back().directories.push_back(start + image * bytes);
    pages.back().shape[2] += image_shape[2];
  }
  return pages;
}

}  // namespace

std::vector<TiffPage> tiff_pages(const std::filesystem::path& path, const ReadOptions& options) {
  const InputFile file(path);
  TiffFile tiff(file, 0);
  if (tiff.get() == nullptr) fail_damaged(path, tiff.problem());
  const int64_t directories_a_page = std::min<int64_t>(imagej_count(tiff, "channels"), 1024);
  std::vector<TiffPage> pages;
  Shape first_shape;
  for (bool more = true; more;) {
    if (pages.empty() ||
        (tiff.field<uint32_t>(TIFFTAG_SUBFILETYPE, 0) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) == 0) {
      const Directory directory = describe(tiff, path, options);
      const Shape shape =
          upright(constant({directory.height, directory.width, directory.channels}, 0), directory.orientation).shape();
      if (pages.empty()) first_shape = shape;
      // Slide scanners add smaller levels, a label and a thumbnail without marking them as such.
      if (pages.empty() || shape == first_shape) {
        if (pages.empty() || std::ssize(pages.back().directories) == directories_a_page)
          pages.push_back({{}, {shape[0], shape[1], 0}});
        pages.back().directories.push_back(directory.offset);
        pages.back().shape[2] += shape[2];
      } else if (shape[0] > first_shape[0] || shape[1] > first_shape[1] ||
                 shape[0] * shape[1] == first_shape[0] * first_shape[1]) {
        fail("the pages of '{}' differ in size or channels ({} and {}). Save them as files of their own.",
             path.string(), to_string(first_shape), to_string(shape));
      }
    }
    more = TIFFLastDirectory(tiff.get()) == 0;
    tiff.forget_problem();
    if (more && TIFFReadDirectory(tiff.get()) != 1)
      fail_damaged(path, text("the page after page {} cannot be read", pages.size()));
  }
  if (TIFFCurrentDirectory(tiff.get()) == 0) {
    if (auto bare = bare_pages(tiff, path, options, first_shape, directories_a_page); !bare.empty())
      pages = std::move(bare);
  }
  if (pages.back().shape != pages.front().shape) fail_damaged(path, "its last page lacks channels");
  return pages;
}

Image read_tiff(const std::filesystem::path& path, const std::vector<TiffPage>& pages, const ReadOptions& options) {
  const auto reader = std::make_shared<TiffReader>(path, pages, options);
  const Directory& first = reader->first();
  const Raster stored(reader->shape(), [reader](const Region& region, float* to) { reader->read(region, to); });
  Image image{.stored = upright(stored, first.orientation),
              .full_scale = first.largest(),
              .integers = first.type.is_integer(),
              .one_bit = first.bits == 1,
              .lossy = first.compression == COMPRESSION_JPEG || first.compression == COMPRESSION_OJPEG,
              .placement = std::make_shared<WorldPlace>(WorldPlace{.geo_tags = reader->tiff().geo_tags()})};
  if (stored.channels() == 1) image.palette = palette_of(reader->tiff(), first);
  image.held_bytes = reader->settle();
  return image;
}

}  // namespace ortrain::data
