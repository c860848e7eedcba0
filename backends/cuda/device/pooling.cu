#include "backends/cuda/device/access.cuh"
#include "backends/cuda/device/channels.h"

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
ORTRAIN_DEVICE Packet load_or_anything(const Array& array, int64_t pixel, int64_t channels, const RowPacket<>& at) {
  return Packets::load(array, (pixel < 0 ? 0 : pixel) * channels + at.first, pixel < 0 ? 0 : at.count);
}

struct Maximum {
  Packet value;
  Lanes<int, kPacket> number;  // Of the first pixel of the window that has it; -1 if all are padding.
};

template <typename Packets>
ORTRAIN_DEVICE Maximum maximum_of(const Pooling& pooling, const Pixel& pooled, const RowPacket<>& at) {
  const AffineLanes<Packets> affine(pooling.affine, pooled[0] - pooling.pooled_box.origin[0], at.first, at.count);
  Maximum best{splat<Packet>(-INFINITY), splat<Lanes<int, kPacket>>(-1)};
  for_window<Packets>(pooling, pooled, [&](const Pixel& pixel, int number) {
    const int64_t index = index_in(pooling.x_box, pixel);
    // Padding is not skipped before the load, since a branch would make each load wait for the one before.
    const Packet x = load_or_anything<Packets>(pooling.x, index, pooling.channels, at);
    ORTRAIN_FOR_LANES(i, kPacket) {
      const float value = affine.value(i, x[i]);
      if (index >= 0 && (value > best.value[i] || best.number[i] < 0 || std::isnan(value))) {
        best.value[i] = value;
        best.number[i] = number;
      }
    }
  });
  return best;
}

template <typename Packets>
struct Pool {
  static ORTRAIN_DEVICE void run(const Pooling& pooling, int64_t index) {
    const RowPacket<> at(index, pooling.channels);
    const Maximum best = maximum_of<Packets>(pooling, pixel_at(pooling.pooled_box, at.row), at);
    Packets::store(pooling.pooled, at.row * pooling.channels + at.first, at.count, best.value);
  }
};

template <typename Packets>
ORTRAIN_DEVICE Packet addend_at(const PoolingGradient& work, int64_t position, int count) {
  return work.addend.data == nullptr ? splat<Packet>(0) : Packets::load(work.addend, position, count);
}

// For windows that tile the dense side: a thread finds one window's maxima, once, and writes all its pixels.
struct TiledWork {
  PoolingGradient gradient;
  PixelBox tiles;  // Those that cover dx. At the far edges they may be no windows.
};

template <typename Packets>
struct ScatterGradient {
  static ORTRAIN_DEVICE void run(const TiledWork& tiled, int64_t index) {
    const PoolingGradient& work = tiled.gradient;
    const Pooling& pooling = work.pooling;
    const RowPacket<> at(index, pooling.channels);
    const Pixel pooled = pixel_at(tiled.tiles, at.row);
    const int64_t window = index_in(pooling.pooled_box, pooled);
    const Packet dy = load_or_anything<Packets>(pooling.pooled, window, pooling.channels, at);
    const Maximum best = maximum_of<Packets>(pooling, pooled, at);
    for_window<Packets>(pooling, pooled, [&](const Pixel& pixel, int number) {
      const int64_t target = index_in(work.dx_box, pixel);
      if (target < 0) return;
      const int64_t position = target * pooling.channels + at.first;
      Packet dx = addend_at<Packets>(work, position, at.count);
      ORTRAIN_FOR_LANES(i, kPacket) dx[i] += window >= 0 && best.number[i] == number ? dy[i] : 0;
      Packets::store(work.dx, position, at.count, dx);
    });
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

  static ORTRAIN_DEVICE void run(const PoolingGradient& work, int64_t index) {
    const Pooling& pooling = work.pooling;
    const RowPacket<> at(index, pooling.channels);
    const Pixel pixel = pixel_at(work.dx_box, at.row);
    const int64_t position = at.row * pooling.channels + at.first;
    Packet dx = addend_at<Packets>(work, position, at.count);
    for (int number = 0; number < pooling.size[1] * pooling.size[2] * pooling.size[3]; ++number) {
      Pixel pooled;
      const int64_t window = find_window(pooling, pixel, number, pooled) ? index_in(pooling.pooled_box, pooled) : -1;
      if (window < 0) continue;
      const Packet dy = Packets::load(pooling.pooled, window * pooling.channels + at.first, at.count);
      const Maximum best = maximum_of<Packets>(pooling, pooled, at);
      ORTRAIN_FOR_LANES(i, kPacket) dx[i] += best.number[i] == number ? dy[i] : 0;
    }
    Packets::store(work.dx, position, at.count, dx);
  }
};

bool may_be_regular(const Pooling& pooling) {
  const bool is_two_by_two = pooling.size[1] == 1 && pooling.size[2] == 2 && pooling.size[3] == 2 &&
                             pooling.dilation[2] == 1 && pooling.dilation[3] == 1;
  return is_two_by_two && pooling.channels % kPacket == 0 && pooling.x_box.count() > 0 &&
         pooling.pooled_box.count() > 0;
}

}  // namespace

void enqueue(const Pooling& pooling, cudaStream_t stream) {
  choose_packets(may_be_regular(pooling), {pooling.x, pooling.pooled}, {pooling.affine.scale, pooling.affine.shift},
                 [&](auto way) {
                   launch_each<Pool<decltype(way)>>(
                       pooling, pooling.pooled_box.count() * ceil_div(pooling.channels, kPacket), stream);
                 });
}

void enqueue(const PoolingGradient& gradient, cudaStream_t stream) {
  const Pooling& pooling = gradient.pooling;
  const int64_t packets = ceil_div(pooling.channels, kPacket);
  TiledWork tiled{gradient, {}};
  for (int axis = 0; axis < kPixelAxes; ++axis) {
    if (pooling.size[axis] != pooling.stride[axis] || pooling.dilation[axis] != 1) {
      return launch_each<GatherGradient>(gradient, gradient.dx_box.count() * packets, stream);
    }
    const int64_t begin = gradient.dx_box.origin[axis] + pooling.pad[axis];
    tiled.tiles.origin[axis] = floor_div(begin, pooling.stride[axis]);
    tiled.tiles.extent[axis] =
        ceil_div(begin + gradient.dx_box.extent[axis], pooling.stride[axis]) - tiled.tiles.origin[axis];
  }
  choose_packets(may_be_regular(pooling), {pooling.x, pooling.pooled, gradient.dx, gradient.addend},
                 {pooling.affine.scale, pooling.affine.shift}, [&](auto way) {
                   launch_each<ScatterGradient<decltype(way)>>(tiled, tiled.tiles.count() * packets, stream);
                 });
}

}  // namespace ortrain::cuda
