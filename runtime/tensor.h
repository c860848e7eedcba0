// Element types, and tensors in host memory.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/shape.h"

namespace ortrain {

// Graphs compute in f32. Statistics are f64, tensor cores take bf16 or f16, and random keys and shapes are i64.
enum class DType { f32, f64, bf16, f16, i64 };

int64_t size_of(DType dtype);
const char* name_of(DType dtype);

// Conversions round to nearest, ties to even.
uint16_t to_bf16(float value);
uint16_t to_f16(float value);
float from_bf16(uint16_t bits);
float from_f16(uint16_t bits);

struct TensorType {
  Shape shape;
  DType dtype = DType::f32;

  int64_t bytes() const { return element_count(shape) * size_of(dtype); }
  bool operator==(const TensorType&) const = default;
};

// A packed row-major tensor that owns its elements.
class Tensor {
 public:
  Tensor() : Tensor(Shape{0}) {}
  explicit Tensor(Shape shape, DType dtype = DType::f32);  // All zeros.
  Tensor(Shape shape, const std::vector<float>& values);
  static Tensor filled(Shape shape, double value, DType dtype = DType::f32);

  const TensorType& type() const { return type_; }
  const Shape& shape() const { return type_.shape; }
  DType dtype() const { return type_.dtype; }
  int64_t size() const { return bytes() / size_of(dtype()); }
  int64_t bytes() const { return static_cast<int64_t>(storage_.size()); }

  std::byte* data() { return storage_.data(); }
  const std::byte* data() const { return storage_.data(); }
  // The elements of an f32 or i64 tensor.
  std::span<float> floats();
  std::span<const float> floats() const;
  std::span<int64_t> integers();
  std::span<const int64_t> integers() const;
  // One element of any type, by its position in memory. Not for hot loops.
  double at(int64_t index) const;
  void set(int64_t index, double value);

  void reshape(Shape shape);
  Tensor converted(DType dtype) const;
  // Axis i of the result is axis `permutation[i]` of this tensor.
  Tensor transposed(const std::vector<int>& permutation) const;
  Tensor cropped(const Region& region) const;

  bool operator==(const Tensor&) const = default;

 private:
  TensorType type_;
  std::vector<std::byte> storage_;
};

using NamedTensors = std::map<std::string, Tensor>;

std::vector<int> inverse_permutation(const std::vector<int>& permutation);
Shape permuted(const Shape& shape, const std::vector<int>& permutation);

}  // namespace ortrain
