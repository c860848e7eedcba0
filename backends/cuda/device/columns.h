// How the threads of a kernel share [samples, pixels, channels], and the sums that they take over the pixels.
#pragma once

#include "backends/cuda/device/array.h"

namespace ortrain::cuda {

// A thread keeps to one packet of channels in one sample, and walks over pixels, so that it loads what belongs to its
// channels and divides its index only once. A block takes `columns` packets, and `rows` pixels at a time out of one of
// the sample's slices, which interleave.
struct Columns {
  // How many pixels a thread takes. Between the two, there are as many blocks as are given.
  struct Runs {
    int64_t shortest;
    int64_t longest;
    int64_t blocks;
  };
  static constexpr int64_t kBlocksToFill = 792;  // Whole waves on an H100, at two or three blocks a multiprocessor.
  static constexpr Runs kMapping{4, 8, kBlocksToFill};
  static constexpr Runs kSumming{
      8, 256, kBlocksToFill};  // A thread adds in float, which stays exact enough only over a short run.

  Columns() = default;
  // Describe samples that share their parameters and sums as one.
  Columns(int64_t samples, int64_t pixels, int64_t channels, Runs runs, int lanes = kPacket);

  int64_t blocks() const { return samples * slices * tiles; }

  int64_t samples = 1;
  int64_t pixels = 0;
  int64_t channels = 0;
  int columns = 1;
  int rows = kBlock;
  int64_t tiles = 1;
  int64_t slices = 1;
};

// Sums for each sample and channel. A kernel leaves those of each slice in the workspace, and a second launch adds
// them.
struct SliceSums {
  static constexpr int kMost = 6;

  int count = 2;
  Array results[kMost];  // Any may be null.
  double* workspace = nullptr;

  ORTRAIN_HOST_DEVICE double* partial(const Columns& shape, int64_t sample, int64_t slice, int which,
                                      int64_t channel) const {
    return workspace + ((sample * shape.slices + slice) * count + which) * shape.channels + channel;
  }
};

inline int64_t sums_workspace_bytes(const Columns& shape, int count = 2) {
  return shape.samples * shape.slices * count * shape.channels * static_cast<int64_t>(sizeof(double));
}

void join_slices(const Columns& shape, const SliceSums& sums, cudaStream_t stream);

}  // namespace ortrain::cuda
