// Kernels on channels-last activations: normalisation, pooling, and what goes before and after a convolution.
#pragma once

#include "backends/cuda/device/array.h"

namespace ortrain::cuda {

// target = activation(source * scale + shift + addend), for each pixel of the target's box. The target is zero in its
// channels from `channels` on, and at pixels outside the source's box. Scales count samples from the source's first.
struct ChannelMap {
  Array source;
  PixelBox source_box;
  int64_t source_pitch = 0;  // From one pixel to the next.
  Array target;
  PixelBox target_box;
  int64_t target_pitch = 0;
  int64_t channels = 0;
  int64_t target_channels = 0;
  Affine affine;
  Array addend;  // Laid out like the target, or null.
};

// The map between two packed tensors of one shape, which copies until it is given more to do.
ChannelMap packed_map(Array source, Array target, const PixelBox& box, int64_t channels);
void enqueue(const ChannelMap& map, cudaStream_t stream);

// Two sums over the pixels of each sample, in two launches. To sum over all samples, describe them as one.
struct ChannelSums {
  enum class Kind {
    moments,            // Of x and of its square.
    moments_after_map,  // The same, after x has been replaced with its affine function.
    gradient,           // Of g * x and of g, where g is dy times the derivative of the affine's activation.
  };

  Kind kind = Kind::moments;
  int64_t samples = 1;
  int64_t pixels = 0;
  int64_t channels = 0;
  Array x;
  Array dy;
  Affine affine;
  Array sums[2];  // The second may be null.
  double* workspace = nullptr;
};

int64_t workspace_bytes(const ChannelSums& sums);
void enqueue(const ChannelSums& sums, cudaStream_t stream);

// See NormalizeGradient.
struct ChannelGradient {
  int64_t samples = 1;
  int64_t pixels = 0;
  int64_t channels = 0;
  Array dy;
  Array x;
  Array dx;
  Affine affine;
  const float* slope = nullptr;  // Null, like the offset, with fixed statistics.
  const float* offset = nullptr;
};

void enqueue(const ChannelGradient& gradient, cudaStream_t stream);

// Boxes are in the coordinates of the unsplit tensors. The window's first axis is unused: it stands for the samples.
struct Pooling {
  int size[kPixelAxes] = {1, 1, 1, 1};
  int64_t stride[kPixelAxes] = {1, 1, 1, 1};
  int64_t dilation[kPixelAxes] = {1, 1, 1, 1};
  int64_t pad[kPixelAxes] = {};
  int64_t channels = 0;
  Array x;
  PixelBox x_box;
  Affine affine;
  Array pooled;  // The result, or its gradient.
  PixelBox pooled_box;
};

struct PoolingGradient {
  Pooling pooling;
  Array dx;
  PixelBox dx_box;
  Array addend;  // May be null.
};

void enqueue(const Pooling& pooling, cudaStream_t stream);
void enqueue(const PoolingGradient& gradient, cudaStream_t stream);

}  // namespace ortrain::cuda
