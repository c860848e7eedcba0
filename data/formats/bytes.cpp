#include "data/formats/bytes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kMostDecodedElements = int64_t{1} << 33;
constexpr int64_t kLeastMappedBytes = 256 * kKiB;

struct Half {
  uint16_t bits;
  explicit operator float() const { return from_f16(bits); }
};

template <typename Number, typename Coded = float>
void convert_from(const uint8_t* from, int64_t count, bool swap, void* to) {
  for (int64_t i = 0; i < count; ++i, from += sizeof(Number)) {
    std::array<uint8_t, sizeof(Number)> bytes;
    std::memcpy(bytes.data(), from, bytes.size());
    if (swap) std::ranges::reverse(bytes);
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a number.
    static_cast<Coded*>(to)[i] = static_cast<Coded>(std::bit_cast<Number>(bytes));
  }
}

using Converter = void (*)(const uint8_t*, int64_t, bool, void*);

Converter converter_for(const NumberType& type) {
  constexpr Converter kByKindAndSize[3][4] = {
      {convert_from<uint8_t, uint8_t>, convert_from<uint16_t, uint16_t>, convert_from<uint32_t>,
       convert_from<uint64_t>},
      {convert_from<int8_t, int16_t>, convert_from<int16_t, int16_t>, convert_from<int32_t>, convert_from<int64_t>},
      {nullptr, convert_from<Half>, convert_from<float>, convert_from<double>}};
  const auto size = static_cast<unsigned>(type.bytes);
  if (!std::has_single_bit(size) || size > 8) return nullptr;
  return kByKindAndSize[static_cast<int>(type.kind)][std::countr_zero(size)];
}

[[noreturn]] void fail_unreadable(const std::filesystem::path& path, int cause) {
  fail("cannot read '{}': {}. Check the path and its permissions.", path.string(),
       std::generic_category().message(cause));
}

bool is_coded_already(const NumberType& type) {
  const Coding coding = type.coding();
  return coding.bytes() == type.bytes && (coding.type == Coding::Type::f32) != type.is_integer() &&
         (!type.big_endian || type.bytes == 1);
}

template <typename Number>
void fill_with(Block& block, float value) {
  using Limits = std::numeric_limits<Number>;
  if (Limits::is_integer) value = std::isnan(value) ? 0 : std::clamp<float>(value, Limits::min(), Limits::max());
  std::fill_n(reinterpret_cast<Number*>(block.data()), block.size() / sizeof(Number), static_cast<Number>(value));
}

uint8_t* allocate(int64_t bytes) {
  void* memory = bytes < kLeastMappedBytes
                     ? std::calloc(bytes + 1, 1)
                     : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == nullptr || memory == MAP_FAILED)
    fail("there is no memory for an image of {}. Convert it to a tiled TIFF.", format_bytes(bytes));
  return static_cast<uint8_t*>(memory);
}

}  // namespace

Block::Block(int64_t bytes) : bytes_(allocate(bytes), Release{bytes}) {}

void Block::Release::operator()(uint8_t* bytes) const {
  if (size < kLeastMappedBytes) return std::free(bytes);
  munmap(bytes, size);
}

NumberType NumberType::named(std::string_view name) {
  if (name.size() != 3 || std::string_view("buif").find(name[1]) == std::string_view::npos) return {.bytes = 0};
  const Kind whole_number = name[1] == 'i' ? Kind::signed_integer : Kind::unsigned_integer;
  return {name[1] == 'f' ? Kind::real : whole_number, name[2] - '0', name[0] == '>'};
}

bool NumberType::is_supported() const { return converter_for(*this) != nullptr; }

Coding NumberType::coding() const {
  if (!is_integer() || bytes > 2) return {};
  return {kind == Kind::signed_integer ? Coding::Type::i16 : bytes == 2 ? Coding::Type::u16 : Coding::Type::u8};
}

void NumberType::convert(const uint8_t* from, int64_t count, void* to) const {
  converter_for (*this)(from, count, big_endian, to);
}

Block NumberType::converted(Block numbers) const {
  if (is_coded_already(*this)) return numbers;
  Block result(numbers.size() / bytes * coding().bytes());
  convert(numbers.data(), numbers.size() / bytes, result.data());
  return result;
}

void fill(Block& block, Coding coding, float value) {
  if (coding.type == Coding::Type::f32) fill_with<float>(block, value);
  if (coding.type == Coding::Type::u8) fill_with<uint8_t>(block, value);
  if (coding.type == Coding::Type::u16) fill_with<uint16_t>(block, value);
  if (coding.type == Coding::Type::i16) fill_with<int16_t>(block, value);
}

void fail_damaged(const std::filesystem::path& path, std::string_view cause) {
  fail("'{}' is damaged or truncated: {}. Copy or export it again, or take it out of the set.", path.string(), cause);
}

void fail_changed(const std::filesystem::path& path) {
  fail("'{}' has changed since it was opened. Leave the files alone during a run, and start again.", path.string());
}

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_unreadable(path_, errno);
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail("'{}' is not an ordinary file. Images are read more than once, so save it to a file first.", path_.string());
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(int64_t offset, void* bytes, int64_t count) const {
  for (int64_t done = 0; done < count;) {
    const ssize_t got = pread(descriptor_, static_cast<char*>(bytes) + done, count - done, offset + done);
    if (got == 0) fail_damaged(path_, "it ends before its data does");
    if (got < 0 && errno != EINTR) fail_unreadable(path_, errno);
    if (got > 0) done += got;
  }
}

std::string InputFile::bytes_at(int64_t offset, int64_t most) const {
  std::string bytes(std::clamp<int64_t>(size_ - offset, 0, most), '\0');
  read(offset, bytes.data(), static_cast<int64_t>(bytes.size()));
  return bytes;
}

uint64_t number_at(std::string_view bytes, uint64_t offset, int count, bool big_endian) {
  uint64_t number = 0;
  for (int i = 0; i < count && offset + i < bytes.size(); ++i) {
    number |= uint64_t{static_cast<uint8_t>(bytes[offset + i])} << 8 * (big_endian ? count - 1 - i : i);
  }
  return number;
}

void require_plausible(const std::filesystem::path& path, const Shape& shape, double bits, double best_ratio) {
  const std::string size = to_string(Shape(shape.begin(), shape.end() - 1));
  double elements = 1;
  for (int64_t side : shape) elements *= std::max<double>(side, 0);
  const int64_t file_bytes = InputFile(path).size();
  if (elements == 0 || elements * bits / 8 > file_bytes * best_ratio) {
    fail_damaged(path,
                 text("its header claims {} pixels, which a file of {} cannot hold", size, format_bytes(file_bytes)));
  }
  if (elements > kMostDecodedElements) {
    fail(
        "'{}' is too large to decode whole: {} pixels, where the limit is 2^33 values. Convert it to a format that is "
        "read by region: tiled TIFF, .npy or uncompressed NIfTI.",
        path.string(), size);
  }
}

Raster raw_file(const std::filesystem::path& path, int64_t offset, const Shape& shape, NumberType type) {
  double needed = type.bytes;
  for (int64_t side : shape) needed *= static_cast<double>(side);
  if (const int64_t size = InputFile(path).size(); offset + needed > size) {
    fail_damaged(path, text("its header claims {} values, but it has only {}", to_string(shape), format_bytes(size)));
  }
  const int size = type.coding().bytes();
  return {shape, type.coding(), [=, path = std::filesystem::absolute(path)](const Region& region, void* elements) {
            constexpr int64_t kChunk = 1 << 16;
            const InputFile file(path);
            auto* to = static_cast<uint8_t*>(elements);
            std::vector<uint8_t> bytes;
            for_each_run(region, shape, [&](int64_t first, int64_t count) {
              if (is_coded_already(type)) {
                file.read(offset + first * size, to, count * size);
              } else {
                for (int64_t done = 0; done < count; done += kChunk) {
                  const int64_t part = std::min(kChunk, count - done);
                  bytes.resize(part * type.bytes);
                  file.read(offset + (first + done) * type.bytes, bytes.data(), part * type.bytes);
                  type.convert(bytes.data(), part, to + done * size);
                }
              }
              to += count * size;
            });
          }};
}

}  // namespace ortrain::data
