#include "backends/cuda/status.h"

#include "runtime/error.h"

namespace ortrain::cuda {

void require(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next launch would be blamed for it.
  const char* advice = "";
  if (status == cudaErrorMemoryAllocation) {
    advice = " Give a smaller --memory, or end other programs that use the GPU.";
  } else if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    advice = " Build with -DORTRAIN_ALL_GPUS=ON, or update the driver.";
  } else if (status == cudaErrorIllegalAddress || status == cudaErrorMisalignedAddress ||
             status == cudaErrorLaunchFailure) {
    advice = " An earlier kernel may be at fault; on one GPU, CUDA_LAUNCH_BLOCKING=1 finds its layer.";
  }
  fail("CUDA failed while {}: {} ({}).{}", action, cudaGetErrorString(status), cudaGetErrorName(status), advice);
}

}  // namespace ortrain::cuda
