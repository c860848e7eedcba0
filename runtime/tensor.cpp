#include "runtime/tensor.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/error.h"

namespace ortrain {
namespace {

template <typename T, typename Owner>
std::span<T> elements(Owner& tensor, DType expected) {
  check(tensor.dtype() == expected, "a tensor of {} is read as {}", name_of(tensor.dtype()), name_of(expected));
  return {reinterpret_cast<T*>(tensor.data()), static_cast<size_t>(tensor.size())};
}

// Fills `target` in order from a source with the given strides.
template <typename T>
T* gather(const T* source, const int64_t* shape, const int64_t* strides, size_t rank, T* target) {
  if (rank == 1) {
    for (int64_t i = 0; i < *shape; ++i) target[i] = source[i * *strides];
    return target + *shape;
  }
  for (int64_t i = 0; i < *shape; ++i) target = gather(source + i * *strides, shape + 1, strides + 1, rank - 1, target);
  return target;
}

template <typename T>
void gather(const Tensor& source, const Shape& strides, Tensor& target) {
  gather(reinterpret_cast<const T*>(source.data()), target.shape().data(), strides.data(), strides.size(),
         reinterpret_cast<T*>(target.data()));
}

}  // namespace

int64_t size_of(DType dtype) { return std::array{4, 8, 2, 2, 8}[static_cast<int>(dtype)]; }

const char* name_of(DType dtype) { return std::array{"f32", "f64", "bf16", "f16", "i64"}[static_cast<int>(dtype)]; }

uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return 0x7fc0;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_f16(float value) {
  const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return 0x7e00;
  if (magnitude >= 65520.0F) return sign | 0x7c00;
  if (magnitude < 0x1p-14F) return sign | static_cast<uint16_t>(std::nearbyint(magnitude * 0x1p24F));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127U - 15U) << 23);
  return sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13);
}

float from_f16(uint16_t bits) {
  const uint32_t rest = bits & 0x7fffU;
  // Scaling moves the exponent's bias from 15 to 127, and is right for subnormal numbers too.
  const float finite = std::bit_cast<float>(rest << 13) * 0x1p112F;
  const float magnitude = rest < 0x7c00 ? finite : std::bit_cast<float>(0x7f800000U | (rest << 13));
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

Tensor::Tensor(Shape shape, DType dtype) : type_{std::move(shape), dtype}, storage_(type_.bytes()) {}

Tensor::Tensor(Shape shape, const std::vector<float>& values) : Tensor(std::move(shape)) {
  check(std::ssize(values) == size(), "{} values do not fill a tensor of {}", values.size(), to_string(type_.shape));
  std::copy(values.begin(), values.end(), floats().begin());
}

Tensor Tensor::filled(Shape shape, double value, DType dtype) {
  Tensor tensor(std::move(shape), dtype);
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) tensor.set(i, value);
  return tensor;
}

std::span<float> Tensor::floats() { return elements<float>(*this, DType::f32); }
std::span<const float> Tensor::floats() const { return elements<const float>(*this, DType::f32); }
std::span<int64_t> Tensor::integers() { return elements<int64_t>(*this, DType::i64); }
std::span<const int64_t> Tensor::integers() const { return elements<const int64_t>(*this, DType::i64); }

double Tensor::at(int64_t index) const {
  switch (dtype()) {
    case DType::f32:
      return reinterpret_cast<const float*>(data())[index];
    case DType::f64:
      return reinterpret_cast<const double*>(data())[index];
    case DType::bf16:
      return from_bf16(reinterpret_cast<const uint16_t*>(data())[index]);
    case DType::f16:
      return from_f16(reinterpret_cast<const uint16_t*>(data())[index]);
    case DType::i64:
      break;
  }
  return static_cast<double>(reinterpret_cast<const int64_t*>(data())[index]);
}

void Tensor::set(int64_t index, double value) {
  switch (dtype()) {
    case DType::f32:
      reinterpret_cast<float*>(data())[index] = static_cast<float>(value);
      break;
    case DType::f64:
      reinterpret_cast<double*>(data())[index] = value;
      break;
    case DType::bf16:
      reinterpret_cast<uint16_t*>(data())[index] = to_bf16(static_cast<float>(value));
      break;
    case DType::f16:
      reinterpret_cast<uint16_t*>(data())[index] = to_f16(static_cast<float>(value));
      break;
    case DType::i64: {
      const int64_t nearest_limit = value > 0 ? INT64_MAX : INT64_MIN;
      reinterpret_cast<int64_t*>(data())[index] =
          std::fabs(value) < 0x1p63 ? static_cast<int64_t>(value) : nearest_limit;
    }
  }
}

void Tensor::reshape(Shape shape) {
  check(element_count(shape) == size(), "cannot reshape {} to {}", to_string(type_.shape), to_string(shape));
  type_.shape = std::move(shape);
}

Tensor Tensor::converted(DType dtype) const {
  if (dtype == type_.dtype) return *this;
  Tensor result(shape(), dtype);
  for (int64_t i = 0, count = size(); i < count; ++i) result.set(i, at(i));
  return result;
}

Tensor Tensor::transposed(const std::vector<int>& permutation) const {
  if (shape().empty()) return *this;
  Tensor result(permuted(shape(), permutation), dtype());
  const Shape strides = permuted(packed_strides(shape()), permutation);
  if (size_of(dtype()) == 2) gather<uint16_t>(*this, strides, result);
  if (size_of(dtype()) == 4) gather<uint32_t>(*this, strides, result);
  if (size_of(dtype()) == 8) gather<uint64_t>(*this, strides, result);
  return result;
}

Tensor Tensor::cropped(const Region& region) const {
  check(contains(whole(shape()), region), "{} is not within {}", to_string(region), to_string(shape()));
  Tensor result(shape_of(region), dtype());
  copy_box(region, data(), whole(shape()), result.data(), region, size_of(dtype()));
  return result;
}

std::vector<int> inverse_permutation(const std::vector<int>& permutation) {
  std::vector<int> inverse(permutation.size());
  for (int axis = 0; axis < std::ssize(permutation); ++axis) inverse[permutation[axis]] = axis;
  return inverse;
}

Shape permuted(const Shape& shape, const std::vector<int>& permutation) {
  Shape result;
  for (int axis : permutation) result.push_back(shape[axis]);
  return result;
}

}  // namespace ortrain
