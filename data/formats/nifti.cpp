// NIfTI-1 in one file, plain or gzipped. X varies fastest, so a volume is [Z, Y, X] as it lies on the disk.
#include <zlib.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "data/formats/encoders.h"
#include "data/formats/readers.h"
#include "runtime/error.h"

namespace ortrain::data {
namespace {

using Kind = NumberType::Kind;
using Stream = std::unique_ptr<gzFile_s, int (*)(gzFile)>;

constexpr int kHeaderBytes = 348;
constexpr int kDataOffset = 352;
constexpr std::string_view kMagic("n+1\0", 4);

// Offsets in the header.
enum Field {
  kDimensions = 40,
  kType = 70,
  kBits = 72,
  kSpacing = 76,
  kOffset = 108,
  kSlope = 112,
  kIntercept = 116,
  kUnits = 123,
  kFormCodes = 252,
  kForms = 256,  // They begin with the quaternion.
  kQuaternionOrigin = 268,
  kAffineRows = 280,
  kFormsEnd = 328,
  kMagicField = 344
};

struct TypeCode {
  int code;
  Kind kind;
  int bytes;
};

constexpr TypeCode kTypeCodes[] = {{2, Kind::unsigned_integer, 1},
                                   {4, Kind::signed_integer, 2},
                                   {8, Kind::signed_integer, 4},
                                   {16, Kind::real, 4},
                                   {64, Kind::real, 8},
                                   {256, Kind::signed_integer, 1},
                                   {512, Kind::unsigned_integer, 2},
                                   {768, Kind::unsigned_integer, 4},
                                   {1024, Kind::signed_integer, 8},
                                   {1280, Kind::unsigned_integer, 8}};

struct Header {
  std::string bytes;

  explicit Header(std::string content) : bytes(std::move(content)) {}
  explicit Header(const Stream& stream) : bytes(kHeaderBytes, '\0') {
    gzread(stream.get(), bytes.data(), kHeaderBytes);
  }

  bool big_endian() const { return number_at(bytes, 0, 4) != kHeaderBytes; }
  bool is_valid() const { return number_at(bytes, 0, 4, big_endian()) == kHeaderBytes && bytes.ends_with(kMagic); }
  int16_t integer(int offset) const { return static_cast<int16_t>(number_at(bytes, offset, 2, big_endian())); }
  float real(int offset) const {
    return std::bit_cast<float>(static_cast<uint32_t>(number_at(bytes, offset, 4, big_endian())));
  }

  template <typename Number>
  void set(int offset, Number value) {
    std::memcpy(bytes.data() + offset, &value, sizeof value);
  }

  // [C, Z, Y, X]: time points and components are channels.
  Shape shape(const std::filesystem::path& path) const {
    const int rank = integer(kDimensions);
    if (rank < 1 || rank > 7) fail_damaged(path, text("its header claims {} axes", rank));
    Shape result(4, 1);
    for (int axis = 1; axis <= rank; ++axis) {
      const int side = integer(kDimensions + 2 * axis);
      if (side < 1) fail_damaged(path, text("its header claims a size of {}", side));
      result[std::max(0, 4 - axis)] *= side;
    }
    return result;
  }

  NumberType type(const std::filesystem::path& path) const {
    for (const TypeCode& known : kTypeCodes) {
      if (known.code == integer(kType)) return {known.kind, known.bytes, big_endian()};
    }
    fail("'{}' has NIfTI data type {}, which is not plain numbers. Save it as integers or floats.", path.string(),
         integer(kType));
  }
};

Stream open_stream(const std::filesystem::path& path, const char* mode) {
  Stream stream(gzopen(path.c_str(), mode), gzclose);
  if (!stream) fail("cannot open '{}'. Check the path and its permissions.", path.string());
  return stream;
}

Pixels inflate(const std::filesystem::path& path, const Stream& stream, int64_t offset, const Shape& shape,
               NumberType type) {
  Pixels pixels(shape, type);
  const bool complete = gzseek(stream.get(), offset, SEEK_SET) == offset &&
                        gzfread(pixels.row(0), 1, pixels.bytes(), stream.get()) == pixels.bytes();
  gzgetc(stream.get());  // Reaching the end checks the sum.
  int error = Z_OK;
  gzerror(stream.get(), &error);
  if (!complete || error != Z_OK) fail_damaged(path, "its compressed data is incomplete");
  return pixels;
}

// Moves the origin of both forms, the quaternion's and the affine one, to a slice of the source's volume.
void move_origin(Header& header, const Header& source, int64_t slice) {
  const double b = source.real(kForms);
  const double c = source.real(kForms + 4);
  const double d = source.real(kForms + 8);
  const double a = std::sqrt(std::max(0.0, 1 - b * b - c * c - d * d));
  const std::array direction = {2 * (b * d + a * c), 2 * (c * d - a * b), a * a + d * d - b * b - c * c};
  const double spacing = source.real(kSpacing + 12) * (source.real(kSpacing) < 0 ? -1 : 1);
  for (int axis = 0; axis < 3; ++axis) {
    const int origin = kQuaternionOrigin + 4 * axis;
    const int row = kAffineRows + 16 * axis;
    header.set(origin, static_cast<float>(source.real(origin) + direction[axis] * spacing * slice));
    header.set<float>(row + 12, source.real(row + 12) + source.real(row + 8) * slice);
  }
}

std::string header_for(const Picture& picture) {
  Header header(std::string(kDataOffset, '\0'));
  header.set<int32_t>(0, kHeaderBytes);
  const Shape& shape = picture.shape;
  const Shape dimensions = {shape[3] > 1 ? 4 : 3, shape[2], shape[1], shape[0], shape[3], 1, 1, 1};
  for (int axis = 0; axis < 8; ++axis) {
    header.set<int16_t>(kDimensions + 2 * axis, dimensions[axis]);
    header.set<float>(kSpacing + 4 * axis, 1);
  }
  for (const TypeCode& known : kTypeCodes) {
    if (known.kind == picture.type.kind && known.bytes == picture.type.bytes) header.set<int16_t>(kType, known.code);
  }
  header.set<int16_t>(kBits, 8 * picture.type.bytes);
  header.set<float>(kOffset, kDataOffset);
  header.set<float>(kSlope, 1);
  header.bytes.replace(kMagicField, kMagic.size(), kMagic);
  if (picture.placement && !picture.placement->nifti_header.empty()) {
    const Header source(picture.placement->nifti_header);
    header.bytes[kUnits] = source.bytes[kUnits];
    for (int at = kSpacing; at < kSpacing + 16; at += 4) header.set(at, source.real(at));
    for (int at = kFormCodes; at < kForms; at += 2) header.set(at, source.integer(at));
    for (int at = kForms; at < kFormsEnd; at += 4) header.set(at, source.real(at));
    if (picture.placement->nifti_slice > 0) move_origin(header, source, picture.placement->nifti_slice);
  }
  return header.bytes;
}

// Channels lie one after another in the file, so it is written plain, and compressed when it is whole.
class NiftiEncoder final : public Encoder {
 public:
  NiftiEncoder(AtomicFile& file, const Picture& picture, bool compressed) : file_(file), picture_(picture) {
    if (std::ranges::max(picture.shape) > INT16_MAX) {
      fail("cannot write '{}': NIfTI holds sides up to 32767. Use a .tif or .npy file.", file.target().string());
    }
    if (compressed) plain_.emplace(file.target().string() + ".plain");
    plain().append(header_for(picture));
  }

  void encode(const Region& band, const Fetch& fetch) override {
    const Shape& shape = picture_.shape;
    const int size = picture_.type.bytes;
    int64_t row = band[0].begin * shape[1] + band[1].begin;
    std::vector<uint8_t> channel(shape[2] * size);
    for_each_row(band, fetch, [&](std::span<uint8_t> pixels) {
      for (int64_t c = 0; c < shape[3]; ++c) {
        for (int64_t x = 0; x < shape[2]; ++x)
          std::memcpy(&channel[x * size], &pixels[(x * shape[3] + c) * size], size);
        plain().write_at(kDataOffset + (c * shape[0] * shape[1] + row) * std::ssize(channel), channel.data(),
                         channel.size());
      }
      ++row;
    });
  }

  void finish() override {
    if (!plain_) return;
    const InputFile source(plain_->temporary());
    Stream stream = open_stream(file_.temporary(), "wb3e");
    std::vector<uint8_t> chunk(1 << 20);
    bool written = true;
    for (int64_t offset = 0; written && offset < source.size(); offset += std::ssize(chunk)) {
      const int64_t count = std::min(std::ssize(chunk), source.size() - offset);
      source.read(offset, chunk.data(), count);
      written = gzwrite(stream.get(), chunk.data(), count) == count;
    }
    if (gzclose(stream.release()) != Z_OK || !written) {
      fail("cannot write '{}'. The disk may be full: free some space or write elsewhere.", file_.target().string());
    }
  }

 private:
  AtomicFile& plain() { return plain_ ? *plain_ : file_; }

  AtomicFile& file_;
  Picture picture_;
  std::optional<AtomicFile> plain_;
};

}  // namespace

bool is_nifti(const std::filesystem::path& path) { return Header(open_stream(path, "rbe")).is_valid(); }

Image read_nifti(const std::filesystem::path& path, const ReadOptions& options) {
  const Stream stream = open_stream(path, "rbe");
  const Header header(stream);
  const Shape shape = header.shape(path);
  const NumberType type = header.type(path);
  if (!(header.real(kOffset) >= 0 && header.real(kOffset) < 0x1p30F)) fail_damaged(path, "its data has no place");
  const int64_t offset = std::max<int64_t>(kDataOffset, static_cast<int64_t>(header.real(kOffset)));

  Image image{.stored = constant(shape, 0),
              .integers = type.is_integer(),
              .placement = std::make_shared<WorldPlace>(WorldPlace{.nifti_header = header.bytes})};
  if (gzdirect(stream.get()) != 0) {
    image.stored = raw_file(path, offset, shape, type);
  } else {
    Pixels::require_plausible(path, permuted(shape, {1, 2, 3, 0}), 8 * type.bytes, kBestDeflateRatio);
    image.held_bytes = element_count(shape) * type.bytes;
    if (!options.header_only) image.stored = inflate(path, stream, offset, shape, type).raster();
  }
  image.stored = transposed(image.stored, {1, 2, 3, 0});

  const float slope = header.real(kSlope);
  const float intercept = header.real(kIntercept);
  if (std::isfinite(slope) && std::isfinite(intercept) && slope != 0 && (slope != 1 || intercept != 0)) {
    image.integers = false;
    image.stored =
        mapped(image.stored, shape[0], [=, channels = shape[0]](const float* from, float* to, int64_t pixels) {
          for (int64_t i = 0; i < pixels * channels; ++i) to[i] = from[i] * slope + intercept;
        });
  }
  return image;
}

std::unique_ptr<Encoder> nifti_encoder(AtomicFile& file, const Picture& picture, bool compressed) {
  return std::make_unique<NiftiEncoder>(file, picture, compressed);
}

}  // namespace ortrain::data
