// Kernels on channels-last activations: normalisation, pooling, and what goes before and after a convolution.
#pragma once

#include "backends/cuda/device/columns.h"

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
  Array addend;        // Laid out like the target, or null.
  bool gated = false;  // See Convolution.
};

// The map between two packed tensors of one shape, which copies until it is given more to do.
ChannelMap packed_map(Array source, Array target, const PixelBox& box, int64_t channels);
void enqueue(const ChannelMap& map, cudaStream_t stream);

// The sums of x and of its square, in two launches.
struct ChannelMoments {
  Columns shape;
  Array x;
  bool maps = false;  // Whether x is first replaced with its affine function.
  Affine affine;
  SliceSums sums;
};

void enqueue(const ChannelMoments& moments, cudaStream_t stream);

// NormalizeSums if the sums have a workspace, and otherwise NormalizeGradient.
struct ChannelGradient {
  static constexpr int kMostProjected = 4;

  Columns shape;
  Array dy;
  Array x;
  Array result;  // NormalizeSums may have none.
  Affine affine;
  Affine line;                        // The slope and the offset; null with fixed statistics.
  const float* projection = nullptr;  // Or else [projected, channels].
  int projected = 0;
  SliceSums sums;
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
  Array addend;    // May be null.
  SliceSums sums;  // Taken if they have a workspace. Then the windows must tile x.
};

int64_t sums_workspace_bytes(const PoolingGradient& gradient);

void enqueue(const Pooling& pooling, cudaStream_t stream);
void enqueue(const PoolingGradient& gradient, cudaStream_t stream);

}  // namespace ortrain::cuda
