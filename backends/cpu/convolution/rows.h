// Moving rows of pixels between a convolution's operands and a worker's buffers, with all that is fused on the way.
#pragma once

#include "backends/cpu/convolution/problem.h"

namespace ortrain::cpu {

// Evenly spaced pixels along the width.
struct Row {
  int64_t sample = 0;
  Point first{};
  int64_t count = 0;
  int64_t step = 1;
};

// Pixels outside the input give zeros. In the buffer, pixels are `stride` apart and start with the first of `channels`.
void read_row(const Input& input, const Row& row, Range channels, float* buffer, int64_t stride);
// Pixels outside the result are dropped. `sums`, unless null, are the sample's statistics.
void write_row(const Result& result, const Row& row, Range channels, const float* buffer, int64_t stride, double* sums);

}  // namespace ortrain::cpu
