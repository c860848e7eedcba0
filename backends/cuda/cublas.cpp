#include "backends/cuda/cublas.h"

#include <cublas_v2.h>

namespace ortrain::cuda {
namespace {

void require(cublasStatus_t status, std::string_view action) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed while {}: {}.", action, cublasGetStatusString(status));
}

cudaDataType cublas_type(DType dtype) {
  if (dtype == DType::f32) return CUDA_R_32F;
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

}  // namespace

std::shared_ptr<cublasContext> make_cublas_handle(const Gpu& gpu, cudaStream_t stream) {
  cublasHandle_t raw = nullptr;
  require(cublasCreate(&raw), "starting");
  std::shared_ptr<cublasContext> handle = owned_on(gpu, raw, cublasDestroy);
  require(cublasSetStream(raw, stream), "starting");
  require(cublasSetMathMode(raw, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION), "starting");
  return handle;
}

// cuBLAS is column-major, where our matrices are their own transposes; so it is asked for b' * a'.
void enqueue(const MatrixProduct& product, CudaStream& stream) {
  const float one = 1;
  const float kept = product.accumulate ? 1 : 0;
  const auto operation = [](bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  const bool tf32 = product.allow_tf32 && product.a.dtype == DType::f32;
  require(cublasSetWorkspace(stream.cublas(), product.workspace, product.workspace_bytes), "taking its workspace");
  require(cublasGemmStridedBatchedEx_64(
              stream.cublas(), operation(product.transpose_b), operation(product.transpose_a), product.n, product.m,
              product.k, &one, product.b.data, cublas_type(product.b.dtype), product.b_pitch, product.b_stride,
              product.a.data, cublas_type(product.a.dtype), product.a_pitch, product.a_stride, &kept,
              product.result.data, cublas_type(product.result.dtype), product.result_pitch, product.result_stride,
              product.batch, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "starting a matrix product");
}

}  // namespace ortrain::cuda
