#include <png.h>

#include "data/formats/encoders.h"
#include "data/formats/guard.h"
#include "data/formats/readers.h"
#include "runtime/error.h"

namespace ortrain::data {
namespace {

void on_error(png_structp png, const char* message) { static_cast<JumpGuard*>(png_get_error_ptr(png))->jump(message); }
void on_warning(png_structp, const char*) {}

class PngReader {
 public:
  explicit PngReader(const std::filesystem::path& path)
      : path_(path), stream_(std::fopen(path.c_str(), "rbe"), std::fclose) {
    if (!stream_) fail("cannot read '{}'. Check the path and its permissions.", path.string());
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, &guard_, on_error, on_warning);
    info_ = png_create_info_struct(png_);
  }
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  // Alpha is kept if there are `channels` with it.
  Image read_header(int64_t channels) {
    call([&] {
      png_init_io(png_, stream_.get());
      png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
      png_read_info(png_, info_);
    });
    const int depth = png_get_bit_depth(png_, info_);
    require_plausible(path_, shape(), depth, kBestDeflateRatio);
    call([&] {
      png_set_packing(png_);
      png_set_swap(png_);
      if (png_get_channels(png_, info_) != channels) png_set_strip_alpha(png_);
      passes_ = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    return {.full_scale = static_cast<float>((1 << depth) - 1), .palette = palette(), .one_bit = depth == 1};
  }

  Shape shape() const {
    return {png_get_image_height(png_, info_), png_get_image_width(png_, info_), png_get_channels(png_, info_)};
  }
  Coding coding() const { return {png_get_bit_depth(png_, info_) == 16 ? Coding::Type::u16 : Coding::Type::u8}; }

  Block decode() {
    Block pixels(element_count(shape()) * coding().bytes());
    const int64_t height = shape().front();
    call([&] {
      for (int64_t row = 0; row < passes_ * height; ++row)
        png_read_row(png_, pixels.data() + row % height * (pixels.size() / height), nullptr);
    });
    return pixels;
  }

 private:
  void call(const std::function<void()>& calls) {
    if (guard_.succeeds(calls)) return;
    fail_damaged(path_, std::feof(stream_.get()) != 0 ? "it ends before its last pixel" : guard_.message);
  }

  std::vector<Colour> palette() const {
    png_colorp entries = nullptr;
    int count = 0;
    if (png_get_color_type(png_, info_) == PNG_COLOR_TYPE_PALETTE) png_get_PLTE(png_, info_, &entries, &count);
    std::vector<Colour> colours;
    for (const png_color& entry : std::span(entries, count)) colours.push_back({entry.red, entry.green, entry.blue});
    return colours;
  }

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream_;
  JumpGuard guard_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  int passes_ = 1;
};

// Its EXIF block may follow the pixels, where libpng would find it only by decoding them.
int orientation_of(const std::filesystem::path& path) {
  constexpr int64_t kSignatureBytes = 8;
  constexpr int64_t kMostExifBytes = 1 << 16;
  const InputFile file(path);
  for (int64_t at = kSignatureBytes; at < file.size();) {
    const std::string head = file.bytes_at(at, 8);
    const auto length = static_cast<int64_t>(number_at(head, 0, 4, true));
    if (head.ends_with("eXIf")) return exif_orientation(file.bytes_at(at + 8, std::min(length, kMostExifBytes)));
    if (head.ends_with("IEND")) break;
    at += length + 12;
  }
  return 1;
}

class PngEncoder final : public Encoder {
 public:
  PngEncoder(AtomicFile& file, Picture picture)
      : file_(file),
        picture_(std::move(picture)),
        png_(png_create_write_struct(PNG_LIBPNG_VER_STRING, &guard_, on_error, on_warning)),
        info_(png_create_info_struct(png_)) {}
  ~PngEncoder() override { png_destroy_write_struct(&png_, &info_); }

  void encode(const Region& band, const Fetch& fetch) override {
    if (band[1].begin == 0) write_header();
    for_each_row(band, fetch, [&](std::span<uint8_t> row) { call([&] { png_write_row(png_, row.data()); }); });
  }

  void finish() override {
    call([&] { png_write_end(png_, nullptr); });
  }

 private:
  static void collect(png_structp png, png_bytep bytes, size_t count) {
    static_cast<std::string*>(png_get_io_ptr(png))->append(reinterpret_cast<const char*>(bytes), count);
  }

  void write_header() {
    std::vector<png_color> palette;
    for (Colour colour : picture_.palette) palette.push_back({colour[0], colour[1], colour[2]});
    const int plain = picture_.shape[3] == 3 ? PNG_COLOR_TYPE_RGB : PNG_COLOR_TYPE_GRAY;
    call([&] {
      png_set_write_fn(png_, &pending_, collect, [](png_structp) {});
      png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
      png_set_compression_level(png_, 3);
      png_set_IHDR(png_, info_, picture_.shape[2], picture_.shape[1], 8 * picture_.type.bytes,
                   palette.empty() ? plain : PNG_COLOR_TYPE_PALETTE, PNG_INTERLACE_NONE, PNG_COMPRESSION_TYPE_DEFAULT,
                   PNG_FILTER_TYPE_DEFAULT);
      if (!palette.empty()) png_set_PLTE(png_, info_, palette.data(), static_cast<int>(palette.size()));
      png_write_info(png_, info_);
      png_set_swap(png_);
    });
  }

  // The file is written outside libpng, through which no exception may pass.
  void call(const std::function<void()>& calls) {
    if (!guard_.succeeds(calls))
      fail("cannot write '{}': {}. Try a .tif file.", file_.target().string(), guard_.message);
    file_.append(pending_);
    pending_.clear();
  }

  AtomicFile& file_;
  Picture picture_;
  JumpGuard guard_;
  std::string pending_;
  png_structp png_;
  png_infop info_;
};

}  // namespace

std::string png_bytes(const std::vector<Colour>& pixels, int64_t width) {
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(width),
                  .height = static_cast<png_uint_32>(pixels.size() / width),
                  .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  check(png_image_write_to_memory(&image, bytes.data(), &size, 0, pixels.data(), 0, nullptr) == 1, "encoding a PNG");
  bytes.resize(size);
  return bytes;
}

std::vector<Stack> read_png(const std::filesystem::path& path, const ReadOptions& options) {
  PngReader header(path);
  const Image image = header.read_header(options.channels);
  const auto decode = [path, channels = options.channels, shape = header.shape(), coding = header.coding()] {
    PngReader reader(path);
    reader.read_header(channels);
    if (reader.shape() != shape || reader.coding() != coding) fail_changed(path);
    return reader.decode();
  };
  return {stack_of(image, {header.shape(), header.coding(), decode, {}, orientation_of(path)}, options)};
}

std::unique_ptr<Encoder> png_encoder(AtomicFile& file, const Picture& picture) {
  return std::make_unique<PngEncoder>(file, picture);
}

}  // namespace ortrain::data
