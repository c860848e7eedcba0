// The inner loops that every pixel passes through, in the widest vectors that the processor has.
#pragma once

#include <array>

#include "data/raster/raster.h"

namespace ortrain::data {

// Turns integers into the floats that they stand for. `from` may be the last bytes of `to`.
void widen(const void* from, Coding coding, int64_t count, float* to);

// Stored pixels to sample from. Four bytes past their end may be read.
struct Patch {
  const void* elements;
  Coding coding;
  int channels;
  int axes;                        // 2 or 3
  std::array<int32_t, 3> origin;   // The place of the first pixel.
  std::array<int32_t, 3> strides;  // In bytes.
};

// For each axis, where `count` pixels lie. They and their neighbours must be inside the patch.
using Places = std::array<const float*, 3>;
void sample_linear(const Patch& patch, const Places& places, int64_t count, float* to);
// Gives stored elements.
void sample_nearest(const Patch& patch, const Places& places, int64_t count, void* to);

// The draws `first` onwards from the standard normal distribution of `key`; see runtime/random.h.
void draw_gaussians(uint64_t key, uint64_t first, int64_t count, float* to);

// Raises values that are not negative to a power.
void raise_to(float* values, int64_t count, float power);

}  // namespace ortrain::data
