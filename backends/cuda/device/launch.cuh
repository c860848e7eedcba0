// The two shapes that our kernels come in. A kernel is a struct of static functions with no CUDA syntax in them, so a
// host compiler takes the same source, and the tests run it without a GPU.
#pragma once

#include "backends/cuda/device/array.h"
#include "backends/cuda/status.h"

#ifdef __CUDACC__
#define ORTRAIN_DEVICE __device__ __forceinline__
#define ORTRAIN_OUTLINED inline __device__ __noinline__
#define ORTRAIN_UNROLL _Pragma("unroll")
#define ORTRAIN_KEEP_LOOP _Pragma("unroll 1")
#else
#include <functional>
#include <memory>
#define ORTRAIN_DEVICE inline
#define ORTRAIN_OUTLINED inline
#define ORTRAIN_UNROLL
#define ORTRAIN_KEEP_LOOP
#endif

namespace ortrain::cuda {

enum class Access { read, write };

#ifdef __CUDACC__

ORTRAIN_DEVICE void announce(const void*, int, Access) {}

template <typename Body, typename Work>
__global__ void __launch_bounds__(kBlock) each_kernel(const __grid_constant__ Work work, int64_t count) {
  const int64_t index = static_cast<int64_t>(blockIdx.x) * kBlock + threadIdx.x;
  if (index < count) Body::run(work, index);
}

template <typename Body, typename Work>
__global__ void __launch_bounds__(kBlock) block_kernel(const __grid_constant__ Work work) {
  __shared__ typename Body::Shared shared;
  Body::gather(work, blockIdx.x, static_cast<int>(threadIdx.x), shared);
  __syncthreads();
  Body::finish(work, blockIdx.x, static_cast<int>(threadIdx.x), shared);
}

#else

// Defined by the program that runs kernels on the host. It hears of every access to global memory.
void announce(const void* address, int bytes, Access access);
// Calls `thread` for each block in turn: for all its threads in phase 0, then for all in phase 1, if there are two.
// A stream that is being captured keeps it for later.
void run_on_host(int64_t blocks, int phases, size_t parameter_bytes, cudaStream_t stream,
                 const std::function<void(int64_t block, int phase, int thread)>& thread);

#endif

// Body::run(work, index) for every index below `count`.
template <typename Body, typename Work>
void launch_each(const Work& work, int64_t count, cudaStream_t stream) {
  if (count == 0) return;
  const int64_t blocks = ceil_div(count, kBlock);
#ifdef __CUDACC__
  each_kernel<Body><<<static_cast<unsigned>(blocks), kBlock, 0, stream>>>(work, count);
#else
  run_on_host(blocks, 1, sizeof(work) + sizeof(count), stream, [work, count](int64_t block, int /*phase*/, int thread) {
    if (const int64_t index = block * kBlock + thread; index < count) Body::run(work, index);
  });
#endif
  require(cudaGetLastError(), "launching a kernel");
}

// In each block, Body::gather() on all threads, a barrier, then Body::finish(). They meet in a Body::Shared.
template <typename Body, typename Work>
void launch_blocks(const Work& work, int64_t blocks, cudaStream_t stream) {
#ifdef __CUDACC__
  block_kernel<Body><<<static_cast<unsigned>(blocks), kBlock, 0, stream>>>(work);
#else
  const auto shared = std::make_shared<typename Body::Shared>();
  run_on_host(blocks, 2, sizeof(work), stream, [work, shared](int64_t block, int phase, int thread) {
    (phase == 0 ? Body::gather : Body::finish)(work, block, thread, *shared);
  });
#endif
  require(cudaGetLastError(), "launching a kernel");
}

}  // namespace ortrain::cuda
