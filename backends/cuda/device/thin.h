// Convolutions with only a few numbers a pixel on one side: a network's first layer on grey images, and its head.
// They are bound by the memory of the wide side. cuDNN would need that staged, and the thin side padded to 8 channels.
#pragma once

#include "backends/cuda/device/columns.h"

namespace ortrain::cuda {

// The thin side, as the `depth` numbers that each pixel of the wide side meets. Boxes are in the unsplit tensors.
struct Patches {
  static constexpr int kMostDepth = 9;  // A thread holds a packet for each in its registers.

  Array x;
  PixelBox box;
  int64_t channels = 0;
  int depth = 0;
  int64_t stride[kPixelAxes] = {1, 1, 1, 1};
  int64_t pad[kPixelAxes] = {};
  int64_t span[kPixelAxes] = {1, 1, 1, 1};
  // Where each number lies from the window's corner: along the axes, and in elements of x.
  int64_t reach[kMostDepth][kPixelAxes] = {};
  int64_t offset[kMostDepth] = {};
};

// result = epilogue(patches times weight), with its moments if the sums have a workspace.
struct Widening {
  static constexpr Columns::Runs kRuns{32, 256,
                                       Columns::kBlocksToFill};  // Long enough to be worth loading the weights.

  Patches patches;
  Array weight;
  int64_t depth_stride = 0;  // Of the weight.
  int64_t channel_stride = 0;
  Affine epilogue;
  Array result;
  PixelBox box;
  Columns shape;
  SliceSums sums;
};

void enqueue(const Widening& widening, cudaStream_t stream);

// result = epilogue(source(x) times weight) at each pixel, for a weight of [results, channels].
struct Thinning {
  static constexpr int kMostResults = 4;

  int64_t samples = 1;
  int64_t pixels = 0;
  int64_t channels = 0;
  int results = 0;
  Array x;
  Affine source;
  Array weight;
  Affine epilogue;
  Array result;
};

void enqueue(const Thinning& thinning, cudaStream_t stream);

// Sums the products of the patches and the wide side, for each thread by itself: [rows, depth, channels] in all.
// The wide side is source(x), or with a dy, what NormalizeGradient gives.
struct ThinGradient {
  static constexpr Columns::Runs kRuns{64, 4096, 264};

  Patches patches;
  Array x;
  Array dy;
  Affine source;
  Affine line;
  PixelBox box;
  Columns shape;
  float* partials = nullptr;

  int64_t rows() const { return shape.samples * shape.slices * shape.rows; }
};

void enqueue(const ThinGradient& gradient, cudaStream_t stream);

}  // namespace ortrain::cuda
