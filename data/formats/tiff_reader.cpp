// TIFF and BigTIFF, read a tile or a strip at a time.
#include <algorithm>
#include <cmath>
#include <utility>

#include "data/formats/geotiff.h"
#include "data/formats/tiff_axes.h"
#include "data/formats/tiff_directory.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;
using Directories = std::vector<Directory>;

constexpr uint32_t kMetaMorphPlanes = 33629;

// The pixels of one series.
struct Pages {
  fs::path path;
  Directories directories;  // For each time, slice and channel.
  Series series;
  float absent = 0;
  std::shared_ptr<Cache> cache;
  int64_t source = 0;
  std::shared_ptr<TiffSums> sums = std::make_shared<TiffSums>();

  const Directory& first() const { return directories.front(); }
};

class PagesReader {
 public:
  explicit PagesReader(std::shared_ptr<const Pages> pages)
      : pages_(std::move(pages)), opening_(pages_->cache, pages_->source) {}

  // [T, Z, planes, H, W, samples]
  Shape shape() const {
    const Series& series = pages_->series;
    const Directory& first = pages_->first();
    return {series.times, series.slices * first.depth, series.channels * first.planes(), first.height,
            first.width,  first.block_shape().back()};
  }

  void read(const Region& region, uint8_t* to) {
    const Series& series = pages_->series;
    const Directory& first = pages_->first();
    const int size = first.type.coding().bytes();
    for (int64_t time = region[0].begin; time < region[0].end; ++time) {
      for (int64_t z = region[1].begin; z < region[1].end; ++z) {
        for (int64_t c = region[2].begin; c < region[2].end; ++c) {
          const int64_t page = (time * series.slices + z / first.depth) * series.channels + c / first.planes();
          const Directory& directory = pages_->directories[page];
          const Region part = {{z % first.depth, z % first.depth + 1}, region[3], region[4], region[5]};
          read_blocks(directory.block_shape(), size, part, to, [&](const Shape& index) {
            const int plane = static_cast<int>(c % first.planes());
            return opening_.get({page, plane, index[0], index[1], index[2]}, directory.block_bytes(),
                                [&] { return decode(directory, plane, index); });
          });
          to += element_count(part) * size;
        }
      }
    }
  }

 private:
  // Each thread that decodes has a handle of its own.
  Block decode(const Directory& directory, int plane, const Shape& index) {
    std::unique_ptr<BlockDecoder> decoder;
    if (const std::lock_guard lock(mutex_); !idle_.empty()) {
      decoder = std::move(idle_.back());
      idle_.pop_back();
    }
    if (!decoder) decoder = std::make_unique<BlockDecoder>(pages_->path, pages_->absent, pages_->sums);
    Block block = decoder->decode(directory, plane, index);
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(decoder));
    return block;
  }

  std::shared_ptr<const Pages> pages_;
  Opening opening_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<BlockDecoder>> idle_;
};

Raster pixels_of(const std::shared_ptr<const Pages>& pages, bool volumes) {
  const auto reader = std::make_shared<PagesReader>(pages);
  const Raster planes(reader->shape(), pages->first().type.coding(),
                      [reader](const Region& region, void* to) { reader->read(region, static_cast<uint8_t*>(to)); });
  if (pages->series.is_sideways) return with_axis(slice(slice(planes, 0, 5), 0, 2), volumes ? kTime : kDepth);
  std::vector<Raster> channels;
  if (planes.shape()[2] > 1 && planes.channels() == 1) {
    channels = {transposed(slice(planes, 0, 5), {0, 1, 3, 4, 2})};
  } else {
    for (int64_t plane = 0; plane < planes.shape()[2]; ++plane) channels.push_back(slice(planes, plane, 2));
  }
  return upright(joined_channels(std::move(channels)), pages->first().orientation);
}

// Drops the last channel, and leaves NaN where that is zero.
Raster with_gaps_at_zeros(const Raster& pixels) {
  const int64_t channels = pixels.channels() - 1;
  return mapped(pixels, channels, [channels](const float* from, float* to, int64_t count) {
    for (; count > 0; --count, from += channels + 1, to += channels) {
      for (int64_t c = 0; c < channels; ++c) to[c] = from[channels] == 0 ? NAN : from[c];
    }
  });
}

// Whether colours only grow or only fall with the index, as those do that tint a measurement.
bool is_ramp(const std::vector<Colour>& palette) {
  const auto is_monotonic = [&](int c) {
    const auto part = [c](const Colour& colour) { return colour[c]; };
    return std::ranges::is_sorted(palette, {}, part) || std::ranges::is_sorted(palette, std::greater(), part);
  };
  return is_monotonic(0) && is_monotonic(1) && is_monotonic(2);
}

class TiffSurvey {
 public:
  TiffSurvey(const fs::path& path, const ReadOptions& options)
      : options_(options), file_(path), tiff_(std::in_place, file_, 0), facts_{.path = path} {
    require_open();
    facts_.description = tiff_->field<const char*>(TIFFTAG_IMAGEDESCRIPTION, "");
    if (!options.ignores_metadata) dialect_ = dialect_of(facts_.description);
    const Directories all = all_directories();
    pages_ = all;
    if (dialect_ != Dialect::ome) pages_ = of_full_resolution();
    const Directory first = pages_.front();
    first.require_readable(path);
    open_at(first.offset);
    facts_.page_shape = {first.depth, first.height, first.width, first.block_samples * first.planes()};
    facts_.pixels_a_unit = {tiff_->field<float>(TIFFTAG_XRESOLUTION, 1), tiff_->field<float>(TIFFTAG_YRESOLUTION, 1)};
    if (pages_.size() == 1) add_bare_pages();
    facts_.pages = std::ssize(pages_);
    may_have_coverage_ = !options.ignores_metadata && pages_.size() == 1 && first.photometric != PHOTOMETRIC_PALETTE;
    if (may_have_coverage_) coverage_ = coverage_of(first, all);
  }

  std::vector<Stack> stacks() {
    std::vector<Stack> result;
    for (Series& series : series_of(facts_, options_)) result.push_back(stack_of(std::move(series)));
    // GDAL may keep a mask band in a file of its own.
    if (const fs::path beside = path().string() + ".msk"; may_have_coverage_ && fs::is_regular_file(beside)) {
      apply_coverage(result.front(), mask_in(beside, result.front()), true);
    } else if (coverage_) {
      pages_ = {*coverage_};
      apply_coverage(result.front(), stack_of({.pages = {0}}), coverage_->is_extra);
    }
    return result;
  }

 private:
  const fs::path& path() const { return facts_.path; }

  void require_open() const {
    if (tiff_->get() == nullptr) fail_damaged(path(), tiff_->problem());
  }

  void open_at(uint64_t offset) {
    if (TIFFCurrentDirOffset(tiff_->get()) == offset) return;
    tiff_.emplace(file_, offset);
    require_open();
  }

  Directories all_directories() {
    Directories all;
    for (;;) {
      all.push_back(Directory::describe(*tiff_, options_.channels));
      // Slide scanners add a label and an overview without marking them as such.
      const std::string words = lower_case(tiff_->field<const char*>(TIFFTAG_IMAGEDESCRIPTION, ""));
      for (const char* name : {"\nlabel ", "\nmacro "})
        all.back().is_extra |= all.size() > 1 && words.find(name) != std::string::npos;
      if (TIFFLastDirectory(tiff_->get()) != 0) return all;
      if (std::ssize(all) == kMostTiffPages) fail_damaged(path(), "it has more pages than the limit of 2^22");
      if (TIFFReadDirectory(tiff_->get()) != 1)
        fail_damaged(path(), text("the page after page {} cannot be read", all.size()));
    }
  }

  // Cameras and scanners put a thumbnail first, and the picture in a directory below it.
  Directories below_the_thumbnail() {
    open_at(pages_.front().offset);
    uint16_t count = 0;
    const uint64_t* offsets = nullptr;
    if (TIFFGetField(tiff_->get(), TIFFTAG_SUBIFD, &count, &offsets) != 1) return {};
    for (const uint64_t offset : std::vector(offsets, offsets + count)) {
      open_at(offset);
      if (const Directory below = Directory::describe(*tiff_, options_.channels); !below.is_extra) return {below};
    }
    return {};
  }

  // An unmarked level of a pyramid, or a slide's thumbnail.
  static bool is_smaller_copy(const Directory& page, const Directory& full) {
    if (4 * page.height > 3 * full.height + 3 || 4 * page.width > 3 * full.width + 3) return false;
    const double shrunk = static_cast<double>(page.width) / static_cast<double>(full.width);
    const double slack = 1 + static_cast<double>(full.height) / static_cast<double>(full.width);
    return full.tiled || std::abs(shrunk * full.height - page.height) <= slack;
  }

  Directories of_full_resolution() {
    Directories kept;
    for (const Directory& page : pages_) {
      if (page.is_extra) continue;
      if (kept.empty() || page.shape() == kept.front().shape() || !is_smaller_copy(page, kept.front()))
        kept.push_back(page);
    }
    if (kept.empty()) kept = below_the_thumbnail();
    return kept.empty() ? Directories{pages_.front()} : kept;
  }

  // MetaMorph, and above 4 GB ImageJ, write one directory and then the pixels of all images one after another.
  void add_bare_pages() {
    Directory first = pages_.front();
    const uint32_t planes = options_.ignores_metadata ? 1 : tiff_->other_field(kMetaMorphPlanes, TIFF_RATIONAL).second;
    const double claimed = planes > 1 ? planes : claimed_pages(facts_);
    if (!(claimed >= 2)) return;
    const bool is_raw = first.compression == COMPRESSION_NONE && !first.tiled && !first.as_rgba;
    const uint64_t start = TIFFGetStrileOffset(tiff_->get(), 0);
    const uint64_t bytes = first.height * ceil_div(first.width * first.block_samples * first.bits, 8) * first.planes();
    const uint64_t room = is_raw && start < file_.size() ? (file_.size() - start) / bytes : 0;
    // Programs that save one slice of a stack often keep its description.
    if (room < 2 && planes <= 1) return;
    if (!is_raw || first.planes() > 1 || first.is_packed()) {
      fail("'{}' is a stack of planes with one directory, in a form that cannot be read. Save it with one a page.",
           path().string());
    }
    if (claimed > static_cast<double>(std::min<uint64_t>(room, kMostTiffPages)))
      fail_damaged(path(), text("it claims {} images, but has room for {}", claimed, room));
    first.bare = true;
    first.type.big_endian = TIFFIsBigEndian(tiff_->get()) != 0;
    pages_.assign(static_cast<size_t>(claimed), first);
    for (size_t image = 0; image < pages_.size(); ++image) pages_[image].offset = start + image * bytes;
  }

  // A map with no no-data value may say what it covers by a mask band, or by an alpha that the model does not take.
  std::optional<Directory> coverage_of(const Directory& first, const Directories& all) const {
    if (read_geo_tags(*tiff_).geo_tags.empty() || read_no_data(*tiff_)) return std::nullopt;
    const auto band = std::ranges::find_if(all, [&](const Directory& page) {
      return page.is_extra && page.bits == 1 && page.shape() == Shape{first.depth, first.height, first.width, 1};
    });
    if (band != all.end()) return *band;
    const Directory with_alpha = Directory::describe(*tiff_, first.channels + 1);
    return with_alpha.channels > first.channels ? std::optional(with_alpha) : std::nullopt;
  }

  Stack mask_in(const fs::path& file, const Stack& image) const {
    Stack mask = read_tiff(file, {.volumes = options_.volumes, .cache = options_.cache}).front();
    Shape wanted = image.shape;
    wanted.back() = 1;
    if (mask.shape != wanted) {
      fail("'{}' is not one mask band of the size of '{}'. Write it again for the whole image, or remove it.",
           file.string(), path().string());
    }
    return mask;
  }

  // `coverage` is a mask band, or else the whole image with its alpha.
  static void apply_coverage(Stack& stack, const Stack& coverage, bool is_band) {
    stack.pixels = [own = stack.pixels, other = coverage.pixels, is_band] {
      return with_gaps_at_zeros(is_band ? joined_channels({own(), other()}) : other());
    };
    stack.image.no_data = NAN;
    stack.image.gaps_are_alpha = true;
    stack.decoded_bytes = coverage.decoded_bytes + (is_band ? stack.decoded_bytes : 0);
    stack.block_bytes += coverage.block_bytes;
  }

  Image image_of(const Directory& first, const Series& series) {
    if (!first.bare) open_at(first.offset);
    const WorldPlace on_a_map = read_geo_tags(*tiff_);
    const bool is_grey = first.photometric <= PHOTOMETRIC_MINISBLACK || first.photometric == PHOTOMETRIC_PALETTE;
    Image image{.full_scale = first.largest(),
                .palette = series.channels == 1 ? palette_of(*tiff_, first) : std::vector<Colour>{},
                .integers = first.type.is_integer(),
                .one_bit = first.bits == 1,
                .lossy = first.is_lossy(),
                .is_measurement = is_grey && !series.is_sideways,
                .no_data = read_no_data(*tiff_),
                .placement = std::make_shared<WorldPlace>(on_a_map.geo_tags.empty() ? series.place : on_a_map)};
    // A microscope's look-up table is for display. Only a colour model has use for one that is a picture's colours.
    if (is_for_display() && (options_.channels != 3 || is_ramp(image.palette))) image.palette.clear();
    image.is_measurement &= image.palette.empty();
    return image;
  }

  bool is_for_display() const { return dialect_ == Dialect::imagej || dialect_ == Dialect::ome; }

  Stack stack_of(Series series) {
    Pages pages{.path = fs::absolute(path()), .cache = options_.cache, .source = options_.cache->new_source()};
    Stack stack;
    const Directory& first = pages_[series.pages.front()];
    for (const int64_t page : series.pages) {
      Directory& directory = pages.directories.emplace_back(pages_[page]);
      directory.require_readable(path());
      if (directory.shape() != first.shape() || directory.planes() != first.planes() || directory.type != first.type) {
        fail(
            "the pages of '{}' differ in size, channels or type ({}x{}x{} and {}x{}x{}). Save them as files of their "
            "own.",
            path().string(), first.height, first.width, first.channels, directory.height, directory.width,
            directory.channels);
      }
      // tifffile marks an array of booleans so, and means nothing by it.
      if (is_for_display() || (dialect_ == Dialect::tifffile && directory.bits == 1)) directory.inverted = false;
      stack.decoded_bytes =
          std::min(stack.decoded_bytes + directory.blocks() * directory.block_bytes(), int64_t{1} << 56);
    }
    if (first.depth > 1) series.times *= std::exchange(series.slices, 1);
    stack.image = image_of(first, series);
    stack.block_bytes = std::min(stack.decoded_bytes, std::max(first.block_bytes(), Opening::kMostBytes));
    pages.absent = options_.ignores_metadata ? 0 : stack.image.no_data.value_or(0);
    pages.series = std::move(series);
    stack.pixels = [all = std::make_shared<const Pages>(std::move(pages)), volumes = options_.volumes] {
      return pixels_of(all, volumes);
    };
    stack.shape = stack.pixels().shape();
    return stack;
  }

  const ReadOptions& options_;
  InputFile file_;
  std::optional<TiffFile> tiff_;
  TiffFacts facts_;
  Dialect dialect_ = Dialect::plain;
  Directories pages_;
  bool may_have_coverage_ = false;
  std::optional<Directory> coverage_;
};

}  // namespace

std::vector<Stack> read_tiff(const fs::path& path, const ReadOptions& options) {
  return TiffSurvey(path, options).stacks();
}

}  // namespace ortrain::data
