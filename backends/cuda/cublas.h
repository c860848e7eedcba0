// Matrix products by cuBLAS.
#pragma once

#include "backends/cuda/device/array.h"
#include "backends/cuda/stream.h"

namespace ortrain::cuda {

std::shared_ptr<cublasContext> make_cublas_handle(const Gpu& gpu, cudaStream_t stream);

// result = a * b, for row-major matrices. a and b have one type; the result has that type or f32.
struct MatrixProduct {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool transpose_a = false;
  bool transpose_b = false;
  int64_t batch = 1;
  int64_t a_stride = 0;  // From one matrix of the batch to the next.
  int64_t b_stride = 0;
  int64_t result_stride = 0;
  int64_t a_pitch = 0;  // From one row, as it is stored, to the next.
  int64_t b_pitch = 0;
  int64_t result_pitch = 0;
  bool accumulate = false;
  bool allow_tf32 = false;
  Array a;
  Array b;
  Array result;
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
};

void enqueue(const MatrixProduct& product, CudaStream& stream);

}  // namespace ortrain::cuda
