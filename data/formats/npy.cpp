// NumPy's format, versions 1 to 3: a Python dictionary as text, then the packed array.
#include <algorithm>
#include <numeric>

#include "data/formats/encoders.h"
#include "data/formats/readers.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

constexpr int64_t kMostHeaderBytes = 1 << 16;

// What follows `key` and its colon in the dictionary.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t start = header.find_first_not_of(' ', header.find(':', header.find(key)) + 1);
  return header.find(key) == std::string_view::npos || start == std::string_view::npos ? "" : header.substr(start);
}

NumberType parse_type(const std::filesystem::path& path, std::string_view value) {
  // Such as '<f4', with its quotes.
  if (value.size() >= 5 && value[0] == value[4]) {
    if (const NumberType type = NumberType::named(value.substr(1, 3)); type.is_supported()) return type;
  }
  fail(
      "'{}' does not hold plain numbers, but objects, records, text or complex values. Save it with "
      "numpy.save(file, array.astype('float32')).",
      path.string());
}

Shape parse_shape(const std::filesystem::path& path, std::string_view value) {
  const size_t end = value.find(')');
  if (!value.starts_with('(') || end == std::string_view::npos) fail_damaged(path, "its header has no shape");
  Shape shape;
  for (std::string part : split_at(',', value.substr(1, end - 1))) {
    if (part.ends_with('L')) part.pop_back();  // Python 2 wrote this.
    if (part.empty()) continue;
    const std::optional<int64_t> side = to_number<int64_t>(part);
    if (!side || *side < 0) fail_damaged(path, "its header has an impossible shape");
    if (*side == 0) fail("'{}' is an empty array. Save at least one sample.", path.string());
    shape.push_back(*side);
  }
  if (shape.size() > kMaxRank) fail("'{}' has {} axes, and the most is {}.", path.string(), shape.size(), kMaxRank);
  return shape;
}

}  // namespace

Image read_npy(const std::filesystem::path& path) {
  const std::string bytes = InputFile(path).first_bytes(kMostHeaderBytes);
  if (!bytes.starts_with("\x93NUMPY")) fail("'{}' is not a .npy file. Write it with numpy.save().", path.string());
  const int length_bytes = number_at(bytes, 6, 1) == 1 ? 2 : 4;
  const uint64_t offset = 8 + length_bytes + number_at(bytes, 8, length_bytes);
  if (offset > bytes.size()) fail_damaged(path, "its header does not end");
  const std::string_view header = std::string_view(bytes).substr(0, offset).substr(8 + length_bytes);

  Shape shape = parse_shape(path, value_of(header, "shape"));
  const NumberType type = parse_type(path, value_of(header, "descr"));
  std::vector<int> permutation(shape.size());
  std::iota(permutation.begin(), permutation.end(), 0);
  if (value_of(header, "fortran_order").starts_with("True")) {
    std::ranges::reverse(shape);
    std::ranges::reverse(permutation);
  }
  return {.name = path.string(),
          .stored = transposed(raw_file(path, static_cast<int64_t>(offset), shape, type), permutation),
          .integers = type.is_integer(),
          .is_tensor = true};
}

std::string npy_header(const Shape& shape) {
  constexpr int64_t kPrefixBytes = 10;
  std::string sides;
  for (int64_t side : shape) sides += text("{}, ", side);
  std::string header = text("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}), }}", sides);
  header.resize(round_up(kPrefixBytes + std::ssize(header) + 1, 64) - kPrefixBytes, ' ');
  header.back() = '\n';
  return std::string("\x93NUMPY\x01") + '\0' + static_cast<char>(header.size()) +
         static_cast<char>(header.size() >> 8) + header;
}

}  // namespace ortrain::data
