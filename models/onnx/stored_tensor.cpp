#include "models/onnx/stored_tensor.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <fstream>

#include "runtime/error.h"

namespace ortrain {
namespace {

static_assert(std::endian::native == std::endian::little);

DType floating_dtype(ElementType type) {
  if (type == ElementType::float16) return DType::f16;
  return type == ElementType::bfloat16 ? DType::bf16 : host_dtype(type);
}

int64_t decode_integer(const char* bytes, ElementType type) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes, stored_size(type));
  const bool is_signed = type == ElementType::int8 || type == ElementType::int16 || type == ElementType::int32;
  const int64_t spare = 64 - 8 * stored_size(type);
  return is_signed ? static_cast<int64_t>(bits << spare) >> spare : static_cast<int64_t>(bits);
}

void require_length(int64_t length, const Shape& shape, ElementType type) {
  const int64_t needed = stored_bytes(shape, type);
  if (length != needed) {
    fail("it holds {} bytes where its shape, {}, needs {}. The file is corrupt: export it again", length,
         to_string(shape), needed);
  }
}

int64_t number_at(const std::map<std::string, std::string>& keys, const std::string& key, int64_t otherwise) {
  const auto found = keys.find(key);
  if (found == keys.end()) return otherwise;
  const std::string& digits = found->second;
  int64_t number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size() || number < 0) {
    fail("its external data has the {} '{}', which is no count of bytes", key, digits);
  }
  return number;
}

// Links are followed first, so that none leads out either.
std::filesystem::path confined_path(const std::filesystem::path& folder, const std::string& location) {
  std::error_code error;
  const std::filesystem::path root = std::filesystem::weakly_canonical(std::filesystem::absolute(folder), error);
  std::filesystem::path path = std::filesystem::weakly_canonical(root / location, error);
  if (!error && std::ranges::mismatch(root, path).in1 != root.end()) {
    fail(
        "its external data, '{}', lies outside the model's folder. Put the data beside the model, or save the model "
        "as one file",
        location);
  }
  if (error || !std::filesystem::is_regular_file(path, error)) {
    fail("its external data file, '{}', is missing. Copy it into the model's folder", location);
  }
  return path;
}

}  // namespace

int64_t stored_bytes(const Shape& shape, ElementType type) {
  if (shape.size() > kMaxRank) fail("it has {} axes, and at most {} are supported", shape.size(), kMaxRank);
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 0; })) fail("its shape has a negative extent");
  // An extent of zero must not hide others that overflow.
  Shape without_zeros = shape;
  std::erase(without_zeros, 0);
  const int64_t count = element_count(without_zeros);
  return without_zeros.size() == shape.size() ? count * stored_size(type) : 0;
}

Tensor decode_elements(std::string_view bytes, const Shape& shape, ElementType type) {
  require_length(std::ssize(bytes), shape, type);
  if (is_floating(type)) {
    Tensor tensor(shape, floating_dtype(type));
    std::ranges::copy(bytes, reinterpret_cast<char*>(tensor.data()));
    if (tensor.dtype() != host_dtype(type)) return tensor.converted(host_dtype(type));
    return tensor;
  }
  Tensor tensor(shape, DType::i64);
  const char* next = bytes.data();
  for (int64_t& element : tensor.integers()) {
    element = decode_integer(next, type);
    next += stored_size(type);
  }
  return tensor;
}

std::string encode_elements(const Tensor& elements, ElementType type) {
  if (is_floating(type)) {
    if (elements.dtype() != floating_dtype(type))
      return encode_elements(elements.converted(floating_dtype(type)), type);
    return {reinterpret_cast<const char*>(elements.data()), static_cast<size_t>(elements.bytes())};
  }
  std::string bytes;
  for (const int64_t& element : elements.integers()) {
    bytes.append(reinterpret_cast<const char*>(&element), stored_size(type));
  }
  return bytes;
}

Tensor read_external_elements(const std::filesystem::path& folder, const std::map<std::string, std::string>& keys,
                              const Shape& shape, ElementType type) {
  if (!keys.contains("location")) fail("its external data has no location");
  const std::string& location = keys.at("location");
  const std::filesystem::path path = confined_path(folder, location);
  const int64_t offset = number_at(keys, "offset", 0);
  const int64_t length = number_at(keys, "length", stored_bytes(shape, type));
  require_length(length, shape, type);

  std::ifstream stream(path, std::ios::binary | std::ios::ate);
  if (!stream) fail("its external data file, '{}', cannot be read: check its permissions", location);
  if (offset > static_cast<int64_t>(stream.tellg()) - length) {
    fail("its external data file, '{}', is truncated. Copy it again", location);
  }
  std::string bytes(length, '\0');
  if (!stream.seekg(offset).read(bytes.data(), length)) fail("reading its external data from '{}' failed", location);
  return decode_elements(bytes, shape, type);
}

}  // namespace ortrain
