// One pass of a normalisation over some pixels of one sample.
#pragma once

#include <array>
#include <cstdint>

#include "ops/arithmetic.h"

namespace ortrain::cpu {

struct NormalizeRows {
  int64_t count = 0;
  int64_t channels = 0;
  Activation activation;
  std::array<const float*, 6> inputs{};  // The op's, from the first of the pixels or for their sample.
  const float* projection = nullptr;
  int64_t projected = 0;  // If not 0, the channels of dy.
  float* result = nullptr;
  double* sums = nullptr;
};

// What NormalizeSums does, for kernels that have the pixels in the cache.
void add_gradient_sums(const NormalizeRows& rows);

}  // namespace ortrain::cpu
