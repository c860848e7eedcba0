#include <optional>

#include "backends/cuda/device/channels.h"
#include "backends/cuda/device/columns.cuh"

namespace ortrain::cuda {
namespace {

// Calls `visit` with each dense pixel in the window of a pooled one, padding included, and its number in the window.
// Regular packets go with windows of 2x2, whose loops are unrolled.
template <typename Packets, typename Visit>
ORTRAIN_DEVICE void for_window(const Pooling& pooling, const Pixel& pooled, Visit visit) {
  Pixel corner;
  ORTRAIN_FOR_LANES(axis, kPixelAxes) corner[axis] = pooled[axis] * pooling.stride[axis] - pooling.pad[axis];
  if constexpr (Packets::kRegular) {
    ORTRAIN_FOR_LANES(number, 4)
    visit(Pixel{{corner[0], corner[1], corner[2] + number / 2, corner[3] + number % 2}}, number);
    return;
  }
  int number = 0;
  for (int d = 0; d < pooling.size[1]; ++d) {
    for (int h = 0; h < pooling.size[2]; ++h) {
      for (int w = 0; w < pooling.size[3]; ++w) {
        visit(Pixel{{corner[0], corner[1] + d * pooling.dilation[1], corner[2] + h * pooling.dilation[2],
                     corner[3] + w * pooling.dilation[3]}},
              number++);
      }
    }
  }
}

// A negative pixel gives values that must not be used.
template <typename Packets>
ORTRAIN_DEVICE Packet load_or_anything(const Array& array, int64_t pixel, int64_t channels, const Column& at) {
  return Packets::load(array, (pixel < 0 ? 0 : pixel) * channels + at.channel, pixel < 0 ? 0 : at.count);
}

struct Maximum {
  Packet value;
  Lanes<int, kPacket> number;  // Of the first pixel of the window that has it; -1 if all are padding.
};

template <typename Packets>
ORTRAIN_DEVICE Maximum maximum_of(const Pooling& pooling, const AffineLanes<Packets>& affine, const Pixel& pooled,
                                  const Column& at) {
  Maximum best{splat<Packet>(-INFINITY), splat<Lanes<int, kPacket>>(-1)};
  for_window<Packets>(pooling, pooled, [&](const Pixel& pixel, int number) {
    const int64_t index = index_in(pooling.x_box, pixel);
    // Padding is not skipped before the load, since a branch would make each load wait for the one before.
    const Packet x = affine.linear(load_or_anything<Packets>(pooling.x, index, pooling.channels, at));
    ORTRAIN_FOR_LANES(i, kPacket) {
      const float value = rectified(affine.activation, x[i]);
      if (index >= 0 && (value > best.value[i] || best.number[i] < 0 || std::isnan(value))) {
        best.value[i] = value;
        best.number[i] = number;
      }
    }
  });
  return best;
}

// The threads walk over the pixels of `box`.
template <typename Job>
struct BoxWork {
  Job job;
  PixelBox box;
  Columns shape;
  SliceSums sums;
};

Columns columns_over(const PixelBox& box, const Pooling& pooling, Columns::Runs runs) {
  const int64_t samples = pooling.affine.sample_stride == 0 ? 1 : box.extent[0];
  return {samples, box.count() / samples, pooling.channels, runs};
}

template <typename Packets>
struct Pool {
  static ORTRAIN_DEVICE void run(const BoxWork<Pooling>& work, const Column& at) {
    const Pooling& pooling = work.job;
    const AffineLanes<Packets> affine(pooling.affine, at.sample, at.channel, at.count);
    PixelWalk walk(work.box, at);
    ORTRAIN_KEEP_LOOP for (int64_t pixel = at.first; pixel < at.end; pixel += at.step) {
      Packets::store(pooling.pooled, pixel * pooling.channels + at.channel, at.count,
                     maximum_of(pooling, affine, walk.take(), at).value);
    }
  }
};

template <typename Packets>
ORTRAIN_DEVICE Packet addend_at(const PoolingGradient& work, int64_t position, int count) {
  return work.addend.data == nullptr ? splat<Packet>(0) : Packets::load(work.addend, position, count);
}

// For windows that tile the dense side: a thread finds one window's maxima, once, and writes all its pixels. At the far
// edges the tiles may be no windows.
template <typename Packets>
struct ScatterGradient {
  static ORTRAIN_DEVICE GradientSums run(const BoxWork<PoolingGradient>& tiles, const Column& at) {
    const PoolingGradient& work = tiles.job;
    const Pooling& pooling = work.pooling;
    const AffineLanes<Packets> affine(pooling.affine, at.sample, at.channel, at.count);
    GradientSums sums;
    PixelWalk walk(tiles.box, at);
    ORTRAIN_KEEP_LOOP for (int64_t tile = at.first; tile < at.end; tile += at.step) {
      const Pixel pooled = walk.take();
      const int64_t window = index_in(pooling.pooled_box, pooled);
      const Packet dy = load_or_anything<Packets>(pooling.pooled, window, pooling.channels, at);
      const Maximum best = maximum_of(pooling, affine, pooled, at);
      for_window<Packets>(pooling, pooled, [&](const Pixel& pixel, int number) {
        const int64_t target = index_in(work.dx_box, pixel);
        if (target < 0) return;
        const int64_t position = target * pooling.channels + at.channel;
        Packet dx = addend_at<Packets>(work, position, at.count);
        ORTRAIN_FOR_LANES(i, kPacket) dx[i] += window >= 0 && best.number[i] == number ? dy[i] : 0;
        Packets::store(work.dx, position, at.count, dx);
        if (tiles.sums.workspace == nullptr) return;
        // The search for the maxima has just brought this into the first cache.
        const Packet x = load_or_anything<Packets>(pooling.x, index_in(pooling.x_box, pixel), pooling.channels, at);
        sums.add(x, affine.gate(dx, x));
      });
    }
    return sums;
  }
};

// For any windows: a thread asks each window that holds its pixel whether the pixel won. No atomics, so the order of
// the sum is fixed.
struct GatherGradient {
  using Packets = AnyPackets;

  // Whether some window has `pixel` as its pixel of the given number, and if so which.
  static ORTRAIN_DEVICE bool find_window(const Pooling& pooling, const Pixel& pixel, int number, Pixel& pooled) {
    pooled[0] = pixel[0];
    ORTRAIN_UNROLL for (int axis = kPixelAxes - 1; axis > 0; --axis) {
      const int64_t corner = pixel[axis] + pooling.pad[axis] - number % pooling.size[axis] * pooling.dilation[axis];
      if (corner < 0 || corner % pooling.stride[axis] != 0) return false;
      pooled[axis] = corner / pooling.stride[axis];
      number /= pooling.size[axis];
    }
    return true;
  }

  static ORTRAIN_DEVICE void run(const BoxWork<PoolingGradient>& pixels, const Column& at) {
    const PoolingGradient& work = pixels.job;
    const Pooling& pooling = work.pooling;
    const AffineLanes<Packets> affine(pooling.affine, at.sample, at.channel, at.count);
    PixelWalk walk(pixels.box, at);
    for (int64_t target = at.first; target < at.end; target += at.step) {
      const Pixel pixel = walk.take();
      const int64_t position = target * pooling.channels + at.channel;
      Packet dx = addend_at<Packets>(work, position, at.count);
      for (int number = 0; number < pooling.size[1] * pooling.size[2] * pooling.size[3]; ++number) {
        Pixel pooled;
        const int64_t window = find_window(pooling, pixel, number, pooled) ? index_in(pooling.pooled_box, pooled) : -1;
        if (window < 0) continue;
        const Packet dy = Packets::load(pooling.pooled, window * pooling.channels + at.channel, at.count);
        const Maximum best = maximum_of(pooling, affine, pooled, at);
        ORTRAIN_FOR_LANES(i, kPacket) dx[i] += best.number[i] == number ? dy[i] : 0;
      }
      Packets::store(work.dx, position, at.count, dx);
    }
  }
};

// The windows that cover dx, if they tile it.
std::optional<PixelBox> tiles_of(const PoolingGradient& gradient) {
  const Pooling& pooling = gradient.pooling;
  PixelBox tiles;
  for (int axis = 0; axis < kPixelAxes; ++axis) {
    if (pooling.size[axis] != pooling.stride[axis] || pooling.dilation[axis] != 1) return std::nullopt;
    const int64_t begin = gradient.dx_box.origin[axis] + pooling.pad[axis];
    tiles.origin[axis] = floor_div(begin, pooling.stride[axis]);
    tiles.extent[axis] = ceil_div(begin + gradient.dx_box.extent[axis], pooling.stride[axis]) - tiles.origin[axis];
  }
  return tiles;
}

// A window holds several pixels.
constexpr Columns::Runs kPoolRuns{1, 4, Columns::kBlocksToFill};
constexpr Columns::Runs kSummingPoolRuns{2, 64, Columns::kBlocksToFill};

bool may_be_regular(const Pooling& pooling) {
  const bool is_two_by_two = pooling.size[1] == 1 && pooling.size[2] == 2 && pooling.size[3] == 2 &&
                             pooling.dilation[2] == 1 && pooling.dilation[3] == 1;
  return is_two_by_two && pooling.channels % kPacket == 0 && pooling.x_box.count() > 0 &&
         pooling.pooled_box.count() > 0;
}

}  // namespace

void enqueue(const Pooling& pooling, cudaStream_t stream) {
  const BoxWork<Pooling> work{pooling, pooling.pooled_box, columns_over(pooling.pooled_box, pooling, kPoolRuns)};
  choose_packets(may_be_regular(pooling), {pooling.x, pooling.pooled}, {pooling.affine.scale, pooling.affine.shift},
                 [&](auto way) { launch_columns<Pool<decltype(way)>>(work, stream); });
}

int64_t sums_workspace_bytes(const PoolingGradient& gradient) {
  return sums_workspace_bytes(columns_over(tiles_of(gradient).value(), gradient.pooling, kSummingPoolRuns));
}

void enqueue(const PoolingGradient& gradient, cudaStream_t stream) {
  const Pooling& pooling = gradient.pooling;
  const std::optional<PixelBox> tiles = tiles_of(gradient);
  const PixelBox box = tiles.value_or(gradient.dx_box);
  const Columns shape = columns_over(box, pooling, gradient.sums.workspace != nullptr ? kSummingPoolRuns : kPoolRuns);
  const BoxWork<PoolingGradient> work{gradient, box, shape, gradient.sums};
  if (!tiles) return launch_columns<GatherGradient>(work, stream);
  choose_packets(may_be_regular(pooling), {pooling.x, pooling.pooled, gradient.dx, gradient.addend},
                 {pooling.affine.scale, pooling.affine.shift},
                 [&](auto way) { launch_sums<ScatterGradient<decltype(way)>>(work, stream); });
}

}  // namespace ortrain::cuda
