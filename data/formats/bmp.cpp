// Windows and OS/2 bitmaps: 1 to 32 bits, bit fields, run lengths, and rows in either order.
#include <bit>
#include <cmath>
#include <utility>

#include "data/formats/readers.h"
#include "runtime/error.h"

namespace ortrain::data {
namespace {

constexpr int64_t kFileHeaderBytes = 14;
constexpr int64_t kOs2HeaderBytes = 12;
constexpr int64_t kMostHeaderBytes = 2048;     // With the largest palette.
constexpr double kBestRunLengthRatio = 16384;  // One code can end a whole row.

enum Compression : uint32_t { kPlain = 0, kRuns8 = 1, kRuns4 = 2, kBitFields = 3, kAlphaBitFields = 6 };

struct Header {
  int64_t width = 0;
  int64_t height = 0;
  bool top_down = false;
  int bits = 0;
  uint32_t compression = kPlain;
  int64_t data_offset = 0;
  std::array<uint32_t, 3> masks = {0xff0000, 0xff00, 0xff};
  std::vector<Colour> palette;

  bool has_runs() const { return compression == kRuns8 || compression == kRuns4; }
  bool has_bit_fields() const { return compression == kBitFields || compression == kAlphaBitFields; }
  int64_t row_of(int64_t stored_row) const { return top_down ? stored_row : height - 1 - stored_row; }

  bool is_supported() const {
    if (has_runs()) return bits == (compression == kRuns8 ? 8 : 4);
    if (has_bit_fields()) return bits == 16 || bits == 32;
    return compression == kPlain && (bits == 24 || (bits <= 32 && std::has_single_bit(static_cast<unsigned>(bits))));
  }
};

Header parse_header(std::string_view bytes) {
  const auto at = [&](int64_t offset, int count) { return static_cast<uint32_t>(number_at(bytes, offset, count)); };
  const int64_t header_bytes = at(14, 4);
  const bool os2 = header_bytes == kOs2HeaderBytes;
  const int64_t height = os2 ? static_cast<int32_t>(at(20, 2)) : static_cast<int32_t>(at(22, 4));
  Header header{.width = static_cast<int32_t>(at(18, os2 ? 2 : 4)),
                .height = std::abs(height),
                .top_down = height < 0,
                .bits = static_cast<int>(at(os2 ? 24 : 28, 2)),
                .compression = os2 ? kPlain : at(30, 4),
                .data_offset = at(10, 4)};
  if (header.bits == 16) header.masks = {0x7c00, 0x3e0, 0x1f};
  if (header.has_bit_fields()) header.masks = {at(54, 4), at(58, 4), at(62, 4)};
  if (header.bits <= 8) {
    const uint32_t most = 1U << header.bits;
    const uint32_t used = os2 || at(46, 4) == 0 ? most : std::min(at(46, 4), most);
    for (uint32_t index = 0; index < used; ++index) {
      const uint32_t entry = at(kFileHeaderBytes + header_bytes + index * (os2 ? 3 : 4), 3);
      header.palette.push_back(
          {static_cast<uint8_t>(entry >> 16), static_cast<uint8_t>(entry >> 8), static_cast<uint8_t>(entry)});
    }
  }
  return header;
}

uint8_t packed_index(std::string_view row, int64_t x, int bits) {
  return static_cast<uint8_t>(row[x * bits / 8]) >> (8 - bits - x * bits % 8) & ((1 << bits) - 1);
}

uint8_t field(uint64_t pixel, uint32_t mask) {
  return mask == 0 ? 0 : static_cast<uint8_t>(((pixel & mask) * 255 + mask / 2) / mask);
}

void read_rows(const InputFile& file, const Header& header, Block& pixels) {
  const int64_t stride = ceil_div(header.width * header.bits, 32) * 4;
  std::string row(ceil_div(header.width * header.bits, 8), '\0');
  for (int64_t y = 0; y < header.height; ++y) {
    file.read(header.data_offset + y * stride, row.data(), static_cast<int64_t>(row.size()));
    uint8_t* to = pixels.data() + header.row_of(y) * (pixels.size() / header.height);
    for (int64_t x = 0; x < header.width; ++x) {
      if (header.bits <= 8) {
        *to++ = packed_index(row, x, header.bits);
        continue;
      }
      const uint64_t pixel = number_at(row, x * header.bits / 8, header.bits / 8);
      for (uint32_t mask : header.masks) *to++ = field(pixel, mask);
    }
  }
}

void read_runs(const std::filesystem::path& path, std::string_view bytes, const Header& header, Block& pixels) {
  enum Escape { kEndOfRow, kEndOfImage, kMove };
  size_t at = header.data_offset;
  const auto take = [&](size_t count) {
    if (at + count > bytes.size()) fail_damaged(path, "it ends before its last pixel");
    return bytes.substr(std::exchange(at, at + count), count);
  };
  const auto next = [&] { return static_cast<uint8_t>(take(1).front()); };
  int64_t x = 0;
  int64_t y = 0;
  const auto put = [&](uint8_t index) {
    if (x < header.width) pixels.data()[header.row_of(y) * header.width + x++] = index;
  };
  while (y < header.height) {
    if (const int count = next(); count > 0) {
      const std::string_view value = take(1);
      for (int i = 0; i < count; ++i) put(packed_index(value, i % (8 / header.bits), header.bits));
      continue;
    }
    const int code = next();
    if (code == kEndOfImage) return;
    if (code == kEndOfRow) {
      x = 0;
      ++y;
    } else if (code == kMove) {
      x += next();
      y += next();
    } else {
      const std::string_view literal = take(ceil_div(code * header.bits, 16) * 2);
      for (int i = 0; i < code; ++i) put(packed_index(literal, i, header.bits));
    }
  }
}

}  // namespace

std::vector<Stack> read_bmp(const std::filesystem::path& path, const ReadOptions& options) {
  const Header header = parse_header(InputFile(path).first_bytes(kMostHeaderBytes));
  if (!header.is_supported()) {
    fail("'{}' is damaged, or a rare kind of BMP ({} bits, compression {}). Convert it to PNG.", path.string(),
         header.bits, header.compression);
  }
  const Shape shape = {header.height, header.width, header.bits <= 8 ? 1 : 3};
  require_plausible(path, shape, static_cast<double>(header.bits) / shape[2],
                    header.has_runs() ? kBestRunLengthRatio : 1);
  const auto decode = [=] {
    const InputFile file(path);
    Block pixels(element_count(shape));
    header.has_runs() ? read_runs(path, file.first_bytes(file.size()), header, pixels)
                      : read_rows(file, header, pixels);
    return pixels;
  };
  return {stack_of({.full_scale = 255, .palette = header.palette}, {shape, {Coding::Type::u8}, decode}, options)};
}

}  // namespace ortrain::data
