// Convolution by its definition, in cuDNN's terms: axes are N, C and the spatial ones, or for the filter K, C and
// those.
#pragma once

#include "runtime/tensor.h"

namespace ortrain::stand_in {

struct StridedTensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  Shape extents;
  Shape strides;

  // From the first element to the end of the last.
  int64_t bytes() const;
};

struct DescribedConvolution {
  enum class Result { x, w, y };

  Result result = Result::y;
  StridedTensor x;
  StridedTensor w;
  StridedTensor y;
  Shape stride;
  Shape dilation;
  Shape pad;
  bool flips = false;
  float alpha = 1;
  float beta = 0;
  bool rounds_to_tf32 = false;
};

void convolve(const DescribedConvolution& convolution);

}  // namespace ortrain::stand_in
