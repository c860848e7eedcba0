// clang-format off
#include <cstdio>  // jpeglib.h needs FILE, and jerror.h needs jpeglib.h.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <algorithm>

#include "data/formats/encoders.h"
#include "data/formats/guard.h"
#include "data/formats/readers.h"
#include "runtime/error.h"

namespace ortrain::data {
namespace {

// Huffman coding spends at least a bit on each block of 8x8 pixels; the rest is room for subsampled colour.
constexpr double kBestJpegRatio = 8192;

using Stream = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

void on_error(j_common_ptr codec) {
  char message[JMSG_LENGTH_MAX];
  codec->err->format_message(codec, message);
  static_cast<JumpGuard*>(codec->client_data)->jump(message);
}

// libjpeg only warns when data is missing, and fills in grey. Nobody should train on that.
void on_message(j_common_ptr codec, int level) {
  const int code = codec->err->msg_code;
  const bool lost =
      code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC;
  if (level < 0 && lost) on_error(codec);
}

jpeg_error_mgr strict_errors() {
  jpeg_error_mgr errors{};
  jpeg_std_error(&errors);
  errors.error_exit = on_error;
  errors.emit_message = on_message;
  return errors;
}

class JpegReader {
 public:
  explicit JpegReader(const std::filesystem::path& path)
      : path_(path), stream_(std::fopen(path.c_str(), "rbe"), std::fclose) {
    if (!stream_) fail("cannot read '{}'. Check the path and its permissions.", path.string());
    codec_.err = &errors_;
    codec_.client_data = &guard_;
  }
  ~JpegReader() { jpeg_destroy_decompress(&codec_); }

  // Gives the shape, which has three channels for CMYK.
  Shape read_header() {
    call([&] {
      jpeg_create_decompress(&codec_);
      jpeg_stdio_src(&codec_, stream_.get());
      jpeg_save_markers(&codec_, JPEG_APP0 + 1, 0xffff);
      jpeg_read_header(&codec_, TRUE);
      jpeg_calc_output_dimensions(&codec_);
    });
    if (codec_.data_precision != 8) {
      fail("'{}' is a JPEG of {} bits, and only 8 are read. Convert it to PNG or TIFF.", path_.string(),
           codec_.data_precision);
    }
    return {codec_.output_height, codec_.output_width, is_cmyk() ? 3 : codec_.output_components};
  }

  // Rows above the region are only skipped, and those below it and the columns beside it cost next to nothing.
  void decode(const Shape& shape, const Region& region, void* to) {
    if (read_header() != shape) fail_changed(path_);
    // Colour is interpolated from neighbours, which a margin keeps as they are in the whole picture.
    constexpr int64_t kMargin = 32;
    const Range columns = intersect(Range{region[1].begin - kMargin, region[1].end + kMargin}, Range{0, shape[1]});
    auto first = static_cast<JDIMENSION>(columns.begin);
    auto count = static_cast<JDIMENSION>(columns.size());
    call([&] {
      jpeg_start_decompress(&codec_);
      if (count < codec_.output_width) jpeg_crop_scanline(&codec_, &first, &count);
      if (region[0].begin > kMargin) jpeg_skip_scanlines(&codec_, region[0].begin - kMargin);
    });
    std::vector<uint8_t> line(size_t{count} * codec_.output_components);
    for (int64_t y = codec_.output_scanline; y < region[0].end; ++y) {
      uint8_t* start = line.data();
      call([&] { jpeg_read_scanlines(&codec_, &start, 1); });
      if (is_cmyk()) to_rgb(line);
      const Region row = {{y, y + 1}, {first, first + count}, {0, shape[2]}};
      copy_box(intersect(row, region), line.data(), row, to, region, 1);
    }
  }

  int orientation() const {
    constexpr std::string_view kExif("Exif\0\0", 6);
    for (jpeg_saved_marker_ptr marker = codec_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (content.starts_with(kExif)) return exif_orientation(content.substr(kExif.size()));
    }
    return 1;
  }

 private:
  void call(const std::function<void()>& calls) {
    if (!guard_.succeeds(calls)) fail_damaged(path_, guard_.message);
  }

  bool is_cmyk() const { return codec_.out_color_space == JCS_CMYK; }

  // Leaves the colours packed at the start of the line.
  void to_rgb(std::vector<uint8_t>& line) const {
    const auto light = [inverted = codec_.saw_Adobe_marker != 0](uint8_t ink) { return inverted ? ink : 255 - ink; };
    for (size_t x = 0; x < line.size() / 4; ++x) {
      const int black = light(line[4 * x + 3]);
      for (size_t c = 0; c < 3; ++c) line[3 * x + c] = (light(line[4 * x + c]) * black + 127) / 255;
    }
  }

  std::filesystem::path path_;
  Stream stream_;
  JumpGuard guard_;
  jpeg_error_mgr errors_ = strict_errors();
  jpeg_decompress_struct codec_{};
};

class JpegEncoder final : public Encoder {
 public:
  JpegEncoder(AtomicFile& file, Shape shape)
      : file_(file), shape_(std::move(shape)), stream_(std::fopen(file.temporary().c_str(), "wbe"), std::fclose) {
    if (!stream_) fail("cannot write '{}'. Choose a place that is writable.", file.target().string());
    codec_.err = &errors_;
    codec_.client_data = &guard_;
  }
  ~JpegEncoder() override { jpeg_destroy_compress(&codec_); }

  void encode(const Region& band, const Fetch& fetch) override {
    if (band[1].begin == 0) call([&] { start(); });
    for_each_row(band, fetch, [&](std::span<uint8_t> bytes) {
      uint8_t* row = bytes.data();
      call([&] { jpeg_write_scanlines(&codec_, &row, 1); });
    });
  }

  void finish() override {
    call([&] { jpeg_finish_compress(&codec_); });
  }

 private:
  void start() {
    jpeg_create_compress(&codec_);
    jpeg_stdio_dest(&codec_, stream_.get());
    codec_.image_height = shape_[1];
    codec_.image_width = shape_[2];
    codec_.input_components = static_cast<int>(shape_[3]);
    codec_.in_color_space = shape_[3] == 3 ? JCS_RGB : JCS_GRAYSCALE;
    jpeg_set_defaults(&codec_);
    jpeg_set_quality(&codec_, 95, TRUE);
    jpeg_start_compress(&codec_, TRUE);
  }

  void call(const std::function<void()>& calls) {
    if (!guard_.succeeds(calls)) fail("cannot write '{}': {}.", file_.target().string(), guard_.message);
  }

  AtomicFile& file_;
  Shape shape_;
  Stream stream_;
  JumpGuard guard_;
  jpeg_error_mgr errors_ = strict_errors();
  jpeg_compress_struct codec_{};
};

}  // namespace

std::vector<Stack> read_jpeg(const std::filesystem::path& path, const ReadOptions& options) {
  JpegReader header(path);
  const Shape shape = header.read_header();
  require_plausible(path, shape, 8, kBestJpegRatio);
  const auto decode_part = [=](const Region& region, void* to) { JpegReader(path).decode(shape, region, to); };
  const auto decode = [=] {
    Block pixels(element_count(shape));
    decode_part(whole(shape), pixels.data());
    return pixels;
  };
  return {stack_of({.full_scale = 255, .lossy = true},
                   {shape, {Coding::Type::u8}, decode, decode_part, header.orientation()}, options)};
}

std::unique_ptr<Encoder> jpeg_encoder(AtomicFile& file, const Picture& picture) {
  return std::make_unique<JpegEncoder>(file, picture.shape);
}

}  // namespace ortrain::data
