// NIfTI-1 and 2 in one file, plain or gzipped. X varies fastest, so a volume is [Z, Y, X] as it lies on the disk.
#include <zlib.h>

#include <algorithm>
#include <array>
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
constexpr int kWideHeaderBytes = 540;
constexpr int kColourType = 128;

// Where a field lies in the header of each version. In the second most are of 8 bytes.
struct Field {
  int narrow;
  int wide;
};

constexpr Field kDimensions = {40, 16};
constexpr Field kType = {70, 12};
constexpr Field kBits = {72, 14};
constexpr Field kSpacing = {76, 104};  // After the quaternion's handedness.
constexpr Field kOffset = {108, 168};
constexpr Field kSlope = {112, 176};  // And the intercept.
constexpr Field kUnits = {123, 500};
constexpr Field kFormCodes = {252, 344};
constexpr Field kQuaternion = {256, 352};  // And its origin, and the affine rows.
constexpr Field kAffineRows = {280, 400};
constexpr int kMagicField = 344;
constexpr int kFormNumbers = 18;
constexpr std::string_view kUnitNames[] = {"", "meter", "millimeter", "micrometer"};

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
  explicit Header(const Stream& stream) : bytes(kWideHeaderBytes, '\0') {
    gzread(stream.get(), bytes.data(), kWideHeaderBytes);
  }
  // Of version 1.
  static Header blank() {
    Header header(std::string(kDataOffset, '\0'));
    header.set<int32_t>({0}, 0, kHeaderBytes);
    header.bytes.replace(kMagicField, kMagic.size(), kMagic);
    for (int axis = 0; axis < 8; ++axis) header.set<float>(kSpacing, axis, 1);
    return header;
  }

  bool big_endian() const { return bytes[0] == 0; }
  bool is_wide() const { return number_at(bytes, 0, 4, big_endian()) == kWideHeaderBytes; }
  bool is_valid() const {
    if (is_wide()) return bytes.compare(4, 3, "n+2") == 0;
    return number_at(bytes, 0, 4, big_endian()) == kHeaderBytes && bytes.compare(kMagicField, 4, kMagic) == 0;
  }

  int64_t integer(Field field, int index, int narrow_bytes, int wide_bytes) const {
    const int size = is_wide() ? wide_bytes : narrow_bytes;
    const uint64_t value = number_at(bytes, (is_wide() ? field.wide : field.narrow) + index * size, size, big_endian());
    return size == 2 ? static_cast<int16_t>(value) : static_cast<int64_t>(value);
  }
  double real(Field field, int index = 0) const {
    const int64_t bits = integer(field, index, 4, 8);
    return is_wide() ? std::bit_cast<double>(bits) : std::bit_cast<float>(static_cast<uint32_t>(bits));
  }
  int type_code() const { return static_cast<int>(integer(kType, 0, 2, 2)); }
  int form_code(int index) const { return static_cast<int>(integer(kFormCodes, index, 2, 4)); }

  template <typename Number>
  void set(Field field, int index, Number value) {
    std::memcpy(bytes.data() + field.narrow + index * sizeof value, &value, sizeof value);
  }

  // [C, T, Z, Y, X]. A fourth axis is time only if a fifth follows it: data sets keep their modalities there.
  Shape shape(const std::filesystem::path& path) const {
    const int64_t rank = integer(kDimensions, 0, 2, 8);
    if (rank < 1 || rank > 7) fail_damaged(path, text("its header claims {} axes", rank));
    Shape result(5, 1);
    for (int axis = 1; axis <= rank; ++axis) {
      const int64_t side = integer(kDimensions, axis, 2, 8);
      if (side < 1 || side > INT32_MAX) fail_damaged(path, text("its header claims a size of {}", side));
      int64_t& place = result[std::max(0, 5 - axis)];
      place = element_count(Shape{place, side});
    }
    if (result[0] == 1) std::swap(result[0], result[1]);
    return result;
  }

  NumberType type(const std::filesystem::path& path) const {
    if (type_code() == kColourType) return {};
    for (const TypeCode& known : kTypeCodes) {
      if (known.code == type_code()) return {known.kind, known.bytes, big_endian()};
    }
    fail("'{}' has NIfTI data type {}, which is not plain numbers. Save it as integers or floats.", path.string(),
         type_code());
  }

  Affine quaternion_form() const {
    const double b = real(kQuaternion, 0);
    const double c = real(kQuaternion, 1);
    const double d = real(kQuaternion, 2);
    const double a = std::sqrt(std::max(0.0, 1 - b * b - c * c - d * d));
    const Affine turn{{{{a * a + b * b - c * c - d * d, 2 * (b * c + a * d), 2 * (b * d - a * c)},
                        {2 * (b * c - a * d), a * a + c * c - b * b - d * d, 2 * (c * d + a * b)},
                        {2 * (b * d + a * c), 2 * (c * d - a * b), a * a + d * d - b * b - c * c}}},
                      {real(kQuaternion, 3), real(kQuaternion, 4), real(kQuaternion, 5)}};
    const auto side = [&](int axis) { return real(kSpacing, axis) == 0 ? 1 : std::abs(real(kSpacing, axis)); };
    return Grid{.scale = {side(1), side(2), side(3) * (real(kSpacing, 0) < 0 ? -1 : 1)}}.within(turn);
  }

  Affine affine_form() const {
    Affine form;
    for (int row = 0; row < 3; ++row) {
      for (int along = 0; along < 3; ++along) form.steps[along][row] = real(kAffineRows, 4 * row + along);
      form.origin[row] = real(kAffineRows, 4 * row + 3);
    }
    return form;
  }

  WorldPlace place() const {
    Header kept = blank();
    const auto units = static_cast<uint8_t>(integer(kUnits, 0, 1, 4));
    kept.set(kUnits, 0, units);
    for (int i = 0; i < 4; ++i) kept.set<float>(kSpacing, i, real(kSpacing, i));
    for (int i = 0; i < 2; ++i) kept.set<int16_t>(kFormCodes, i, form_code(i));
    for (int i = 0; i < kFormNumbers; ++i) kept.set<float>(kQuaternion, i, real(kQuaternion, i));
    return {.frame = form_code(0) > 0 || form_code(1) > 0 ? WorldPlace::Frame::patient : WorldPlace::Frame::spacing,
            .file_affine = form_code(1) > 0 ? affine_form() : quaternion_form(),
            .unit = std::string(kUnitNames[units % 4]),
            .nifti_header = kept.bytes};
  }
};

Stream open_stream(const std::filesystem::path& path, const char* mode) {
  Stream stream(gzopen(path.c_str(), mode), gzclose);
  if (!stream) fail("cannot open '{}'. Check the path and its permissions.", path.string());
  return stream;
}

Block inflate(const std::filesystem::path& path, int64_t offset, int64_t count, NumberType type) {
  const Stream stream = open_stream(path, "rbe");
  Block numbers(count * type.bytes);
  const bool complete = gzseek(stream.get(), offset, SEEK_SET) == offset &&
                        gzfread(numbers.data(), 1, numbers.size(), stream.get()) == numbers.size();
  const auto is_sound = [&] {
    int error = Z_OK;
    gzerror(stream.get(), &error);
    return error == Z_OK;
  };
  // Reaching the end checks the sum. A further read would forget that the stream was cut short.
  std::array<char, 4096> rest{};
  while (is_sound() && gzeof(stream.get()) == 0) gzread(stream.get(), rest.data(), rest.size());
  if (!complete || !is_sound()) fail_damaged(path, "its compressed data is incomplete, or its checksum is wrong");
  return type.converted(std::move(numbers));
}

// A header with both forms of the source's, the quaternion's and the affine one, laid over the result's pixels.
Header header_at(const WorldPlace& place) {
  if (place.nifti_header.empty()) {
    Header header = Header::blank();
    const auto* unit = std::ranges::find(kUnitNames, place.unit);
    const bool is_known = unit != std::end(kUnitNames);
    header.set<uint8_t>(kUnits, 0, is_known ? unit - kUnitNames : 2);
    for (int along = 0; along < 3; ++along)
      header.set<float>(kSpacing, along + 1,
                        place.affine().spacing()[along] * (is_known ? 1 : millimetres_in(place.unit)));
    return header;
  }
  const Header source(place.nifti_header);
  Header header = source;
  if (place.grid == Grid{}) return header;
  const Affine by_quaternion = place.grid.within(source.quaternion_form());
  const Affine by_rows = place.grid.within(source.affine_form());
  for (int i = 0; i < 3; ++i) {
    header.set<float>(kSpacing, i + 1, source.real(kSpacing, i + 1) * place.grid.scale[i]);
    header.set<float>(kQuaternion, i + 3, by_quaternion.origin[i]);
    for (int along = 0; along < 3; ++along) header.set<float>(kAffineRows, 4 * i + along, by_rows.steps[along][i]);
    header.set<float>(kAffineRows, 4 * i + 3, by_rows.origin[i]);
  }
  return header;
}

std::string header_for(const Picture& picture) {
  Header header = header_at(picture.placement ? *picture.placement : WorldPlace{});
  const Shape& shape = picture.shape;
  Shape dimensions = {shape[2], shape[1], shape[0] / picture.frames};
  if (picture.frames > 1) dimensions.push_back(picture.frames);
  if (shape[3] > 1) dimensions.push_back(shape[3]);
  dimensions.insert(dimensions.begin(), std::ssize(dimensions));
  dimensions.resize(8, 1);
  for (int axis = 0; axis < 8; ++axis) header.set<int16_t>(kDimensions, axis, dimensions[axis]);
  for (const TypeCode& known : kTypeCodes) {
    if (known.kind == picture.type.kind && known.bytes == picture.type.bytes) header.set<int16_t>(kType, 0, known.code);
  }
  header.set<int16_t>(kBits, 0, 8 * picture.type.bytes);
  header.set<float>(kOffset, 0, kDataOffset);
  header.set<float>(kSlope, 0, 1);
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
    int64_t row = band[0].begin * shape[1] + band[1].begin;
    for_each_row(band, fetch, [&](std::span<uint8_t> pixels) {
      for (int64_t c = 0; c < shape[3]; ++c) {
        const std::vector<uint8_t> channel = some_channels(pixels, picture_, {c, c + 1});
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

std::vector<Stack> read_nifti(const std::filesystem::path& path, const ReadOptions& options) {
  const Stream stream = open_stream(path, "rbe");
  const Header header(stream);
  const NumberType type = header.type(path);
  const bool is_colour = header.type_code() == kColourType;
  Shape shape = header.shape(path);
  if (is_colour) shape = {element_count(Shape{shape[0], shape[1]}), shape[2], shape[3], shape[4], 3};
  const double start = header.is_wide() ? static_cast<double>(header.integer(kOffset, 0, 4, 8)) : header.real(kOffset);
  if (!(start >= 0 && start < 0x1p30)) fail_damaged(path, "its data has no place");
  const int64_t offset = std::max<int64_t>(kDataOffset, static_cast<int64_t>(start));

  Stack stack{.image = {.full_scale = is_colour ? 255.F : 1.F,
                        .integers = type.is_integer(),
                        .is_measurement = !is_colour,
                        .placement = std::make_shared<WorldPlace>(header.place())}};
  std::function<Raster()> stored;
  if (gzdirect(stream.get()) != 0) {
    stored = [all = raw_file(path, offset, shape, type)] { return all; };
  } else {
    require_plausible(path, is_colour ? shape : permuted(shape, {1, 2, 3, 4, 0}), 8 * type.bytes, kBestDeflateRatio);
    const int64_t bytes = stack.decoded_bytes = stack.block_bytes = element_count(shape) * type.coding().bytes();
    stored = [=, cache = options.cache, source = options.cache->new_source()] {
      return Raster(shape, type.coding(),
                    [=, opening = std::make_shared<Opening>(cache, source)](const Region& region, void* to) {
                      const SharedBlock all =
                          opening->get({}, bytes, [&] { return inflate(path, offset, element_count(shape), type); });
                      copy_box(region, all->data(), whole(shape), to, region, type.coding().bytes());
                    });
    };
  }

  const auto slope = static_cast<float>(header.real(kSlope, 0));
  const auto intercept = static_cast<float>(header.real(kSlope, 1));
  const bool is_scaled =
      !is_colour && std::isfinite(slope) && std::isfinite(intercept) && slope != 0 && (slope != 1 || intercept != 0);
  if (is_scaled) {
    stack.image.step = type.is_integer() ? std::abs(slope) : 0;
    stack.image.integers = false;
  }
  stack.pixels = [=] {
    Raster values = is_colour       ? stored()
                    : shape[0] == 1 ? with_axis(slice(stored(), 0), kChannels)
                                    : transposed(stored(), {1, 2, 3, 4, 0});
    if (!is_scaled) return values;
    return changed(values, [=, channels = shape[0]](float* value, int64_t pixels) {
      for (float& one : std::span(value, pixels * channels)) one = one * slope + intercept;
    });
  };
  stack.shape = stack.pixels().shape();
  return {stack};
}

std::unique_ptr<Encoder> nifti_encoder(AtomicFile& file, const Picture& picture, bool compressed) {
  return std::make_unique<NiftiEncoder>(file, picture, compressed);
}

}  // namespace ortrain::data
