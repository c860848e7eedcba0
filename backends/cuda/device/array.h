// How device code is told about tensors. Everything here is plain data, passed to kernels by value.
#pragma once

#include <driver_types.h>

#include "ops/arithmetic.h"
#include "runtime/tensor.h"

namespace ortrain::cuda {

// Elements in a device's memory. The type is a run-time value, so that one compiled kernel can serve every mix of
// types.
struct Array {
  Array() = default;
  Array(const void* data, DType dtype) : data(static_cast<std::byte*>(const_cast<void*>(data))), dtype(dtype) {}

  std::byte* data = nullptr;
  DType dtype = DType::f32;

  Array from(int64_t index) const { return {data + index * size_of(dtype), dtype}; }
};

// A thread handles this many neighbouring elements: 16 bytes of a narrow type, twice 16 of f32.
inline constexpr int kPacket = 8;
inline constexpr int kBlock = 256;

inline int64_t product(const int64_t* extents, int count) {
  int64_t result = 1;
  for (int i = 0; i < count; ++i) result *= extents[i];
  return result;
}

// Pixels of a channels-last tensor, along the samples and three spatial axes.
inline constexpr int kPixelAxes = 4;

struct PixelBox {
  int64_t origin[kPixelAxes] = {};
  int64_t extent[kPixelAxes] = {1, 1, 1, 1};

  ORTRAIN_HOST_DEVICE int64_t per_sample() const { return extent[1] * extent[2] * extent[3]; }
  ORTRAIN_HOST_DEVICE int64_t count() const { return extent[0] * per_sample(); }
};

// activation(x * scale + shift), by channel. Either may be null.
struct Affine {
  const float* scale = nullptr;
  const float* shift = nullptr;
  int64_t sample_stride = 0;  // 0 where all samples share them.
  Activation activation;
};

}  // namespace ortrain::cuda
