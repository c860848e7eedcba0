#include "data/formats/jpeg2000.h"

#include <openjpeg.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "data/formats/readers.h"
#include "runtime/error.h"

namespace ortrain::data {
namespace {

constexpr double kBestRatio = 1 << 20;
constexpr int64_t kMostHeaderBytes = 16 << 20;

class Decoder {
 public:
  Decoder(std::filesystem::path path, std::string_view bytes)
      : path_(std::move(path)),
        bytes_(bytes),
        codec_(opj_create_decompress(bytes.starts_with("\xff\x4f") ? OPJ_CODEC_J2K : OPJ_CODEC_JP2), opj_destroy_codec),
        stream_(opj_stream_create(1 << 16, OPJ_TRUE), opj_stream_destroy) {
    opj_set_error_handler(codec_.get(), on_error, this);
    opj_stream_set_user_data(stream_.get(), this, nullptr);
    opj_stream_set_user_data_length(stream_.get(), bytes.size());
    opj_stream_set_read_function(stream_.get(), read);
    opj_stream_set_skip_function(stream_.get(), skip);
    opj_stream_set_seek_function(stream_.get(), seek);
    opj_dparameters_t parameters;
    opj_set_default_decoder_parameters(&parameters);
    opj_image_t* image = nullptr;
    const bool done =
        opj_setup_decoder(codec_.get(), &parameters) && opj_read_header(stream_.get(), codec_.get(), &image);
    image_.reset(image);
    require(done && image->numcomps > 0);
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const opj_image_t& image() const { return *image_; }
  Shape shape() const { return {image_->y1 - image_->y0, image_->x1 - image_->x0, image_->numcomps}; }

  Block decode(const Shape& wanted, int bytes, bool is_ycbcr) {
    const Shape size = shape();
    require(size[0] <= wanted[0] && size[1] <= wanted[1] && size[2] >= wanted[2] && size[2] <= wanted[2] + 1);
    require(opj_decode(codec_.get(), stream_.get(), image_.get()) && opj_end_decompress(codec_.get(), stream_.get()));
    require(std::ranges::all_of(std::span(image_->comps, size[2]), [](const opj_image_comp_t& component) {
      return component.data != nullptr && component.w > 0 && component.h > 0;
    }));
    is_ycbcr = (is_ycbcr || image_->color_space == OPJ_CLRSPC_SYCC) && wanted[2] >= 3;
    Block block(element_count(wanted) * bytes);
    std::vector<int32_t> pixel(wanted[2]);
    for (uint32_t y = 0; y < size[0]; ++y) {
      uint8_t* to = block.data() + y * wanted[1] * wanted[2] * bytes;
      for (uint32_t x = 0; x < size[1]; ++x) {
        for (size_t c = 0; c < pixel.size(); ++c) {
          const opj_image_comp_t& plane = image_->comps[c];
          pixel[c] =
              plane.data[size_t{std::min(y / plane.dy, plane.h - 1)} * plane.w + std::min(x / plane.dx, plane.w - 1)];
        }
        if (is_ycbcr) to_rgb(pixel);
        for (const int32_t value : pixel) to = std::copy_n(reinterpret_cast<const uint8_t*>(&value), bytes, to);
      }
    }
    return block;
  }

 private:
  void to_rgb(std::vector<int32_t>& pixel) const {
    const float middle = std::ldexp(0.5F, static_cast<int>(std::min(image_->comps[0].prec, 16U)));
    const auto luma = static_cast<float>(pixel[0]);
    const float blue = pixel[1] - middle;
    const float red = pixel[2] - middle;
    const std::array rgb = {luma + 1.402F * red, luma - 0.344136F * blue - 0.714136F * red, luma + 1.772F * blue};
    for (int c = 0; c < 3; ++c) pixel[c] = static_cast<int32_t>(std::clamp(rgb[c] + 0.5F, 0.F, 2 * middle - 1));
  }

  void require(bool done) const {
    if (!done) fail_damaged(path_, problem_.empty() ? "its JPEG 2000 data does not fit its header" : problem_);
  }

  static void on_error(const char* message, void* self) {
    std::string& problem = static_cast<Decoder*>(self)->problem_;
    if (problem.empty()) problem.assign(message, std::strcspn(message, "\n"));
  }

  static OPJ_SIZE_T read(void* to, OPJ_SIZE_T count, void* user) {
    Decoder& self = *static_cast<Decoder*>(user);
    if (self.position_ >= self.bytes_.size()) return static_cast<OPJ_SIZE_T>(-1);
    count = self.bytes_.copy(static_cast<char*>(to), count, self.position_);
    self.position_ += count;
    return count;
  }

  static OPJ_OFF_T skip(OPJ_OFF_T count, void* user) {
    static_cast<Decoder*>(user)->position_ += count;
    return count;
  }

  static OPJ_BOOL seek(OPJ_OFF_T position, void* user) {
    static_cast<Decoder*>(user)->position_ = position;
    return OPJ_TRUE;
  }

  std::filesystem::path path_;
  std::string_view bytes_;
  size_t position_ = 0;
  std::string problem_;
  std::unique_ptr<opj_codec_t, void (*)(opj_codec_t*)> codec_;
  std::unique_ptr<opj_stream_t, void (*)(opj_stream_t*)> stream_;
  std::unique_ptr<opj_image_t, void (*)(opj_image_t*)> image_{nullptr, opj_image_destroy};
};

}  // namespace

Block decode_jpeg2000(const std::filesystem::path& path, std::string_view stream, const Shape& shape, int bytes,
                      bool is_ycbcr) {
  return Decoder(path, stream).decode(shape, bytes, is_ycbcr);
}

std::vector<Stack> read_jp2(const std::filesystem::path& path, const ReadOptions& options) {
  const std::string head = InputFile(path).first_bytes(kMostHeaderBytes);
  const Decoder header(path, head);
  Shape shape = header.shape();
  const opj_image_comp_t& first = header.image().comps[0];
  const int bits = static_cast<int>(first.prec);
  if (bits > 16) fail("'{}' is a JPEG 2000 of {} bits, and 16 are read. Convert it to TIFF.", path.string(), bits);
  require_plausible(path, shape, bits, kBestRatio);
  if ((shape[2] == 2 || shape[2] == 4) && shape[2] != options.channels) --shape[2];
  const Coding coding{first.sgnd != 0 ? Coding::Type::i16 : bits > 8 ? Coding::Type::u16 : Coding::Type::u8};
  const auto decode = [=] {
    const InputFile file(path);
    return decode_jpeg2000(path, file.first_bytes(file.size()), shape, coding.bytes(), false);
  };
  return {stack_of({.full_scale = static_cast<float>((1 << bits) - 1)}, {shape, coding, decode}, options)};
}

}  // namespace ortrain::data
