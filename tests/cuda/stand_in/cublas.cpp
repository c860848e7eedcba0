// cuBLAS's functions, column-major as its manual has them.
#include <cublas_v2.h>

#include <cstring>

#include "tests/cuda/stand_in/machine.h"

using namespace ortrain;
using namespace ortrain::stand_in;

struct cublasContext {
  int device = 0;
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

namespace {

template <typename Body>
cublasStatus_t call(Body body) {
  return guarded(CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE, body);
}

// A batch of matrices as they are after their operation.
struct Matrices {
  const void* data;
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t stride;
  bool transposed;

  DType dtype() const {
    demand(type == CUDA_R_32F || type == CUDA_R_16BF || type == CUDA_R_16F, "a matrix has an unknown type");
    if (type == CUDA_R_32F) return DType::f32;
    return type == CUDA_R_16BF ? DType::bf16 : DType::f16;
  }

  int64_t index(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * stride + (transposed ? row * leading + column : column * leading + row);
  }

  void use(const CUstream_st& stream, int64_t batch, bool written) const {
    demand(leading >= (transposed ? columns : rows), "a matrix's leading dimension is too small");
    const int64_t bytes = (index(batch - 1, rows - 1, columns - 1) + 1) * size_of(dtype());
    machine().use(stream, data, bytes, written, "a matrix product");
  }
};

}  // namespace

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return this_thread().last_breach.c_str(); }

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
  *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return call([&] { *handle = new cublasContext{.device = this_thread().device}; });
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return call([&] { delete handle; });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  return call([&] { *handle = {handle->device, streamId}; });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t workspaceSizeInBytes) {
  return call([&] {
    demand_aligned(workspace, 256, "cuBLAS's workspace");
    *handle = {handle->device, handle->stream, workspace, workspaceSizeInBytes};
  });
}

cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                             int64_t m, int64_t n, int64_t k, const void* alpha, const void* A,
                                             cudaDataType Atype, int64_t lda, long long strideA, const void* B,
                                             cudaDataType Btype, int64_t ldb, long long strideB, const void* beta,
                                             void* C, cudaDataType Ctype, int64_t ldc, long long strideC,
                                             int64_t batchCount, cublasComputeType_t computeType,
                                             cublasGemmAlgo_t /*algo*/) {
  const auto work = [=, context = *handle, scale = *static_cast<const float*>(alpha),
                     keep = *static_cast<const float*>(beta)](const CUstream_st& stream) {
    const bool tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
    demand(Atype == Btype && (Ctype == Atype || Ctype == CUDA_R_32F) &&
               (computeType == CUBLAS_COMPUTE_32F || (tf32 && Atype == CUDA_R_32F)),
           "cuBLAS has no product of these types");
    ++machine().counts.launches;
    const Matrices a{A, Atype, m, k, lda, strideA, transa == CUBLAS_OP_T};
    const Matrices b{B, Btype, k, n, ldb, strideB, transb == CUBLAS_OP_T};
    const Matrices c{C, Ctype, m, n, ldc, strideC, false};
    a.use(stream, batchCount, false);
    b.use(stream, batchCount, false);
    c.use(stream, batchCount, true);
    demand(context.workspace != nullptr, "cuBLAS would allocate a workspace of its own");
    machine().use(stream, context.workspace, static_cast<int64_t>(context.workspace_bytes), true, "cuBLAS's workspace");
    std::memset(context.workspace, 0xff, context.workspace_bytes);

    const auto input = [&](const Matrices& from, int64_t matrix, int64_t row, int64_t column) {
      const double value = read_element(from.data, from.dtype(), from.index(matrix, row, column));
      return tf32 ? to_tf32(value) : value;
    };
    for (int64_t i = 0; i < batchCount * m * n; ++i) {
      const int64_t matrix = i / (m * n);
      const int64_t position = c.index(matrix, i % m, i / m % n);
      double sum = 0;
      for (int64_t j = 0; j < k; ++j) sum += input(a, matrix, i % m, j) * input(b, matrix, j, i / m % n);
      const double before = keep == 0 ? 0 : keep * read_element(C, c.dtype(), position);
      write_element(C, c.dtype(), position, scale * sum + before);
    }
  };
  return call([&] {
    demand(handle->device == this_thread().device, "a cuBLAS handle of another GPU is used");
    machine().submit(handle->stream, work);
  });
}
