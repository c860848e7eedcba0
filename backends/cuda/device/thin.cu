#include "backends/cuda/device/thin.h"

#include "backends/cuda/device/columns.cuh"

namespace ortrain::cuda {
namespace {

constexpr int kDepth = Patches::kMostDepth;
using Patch = Lanes<float, kDepth>;

// Neighbouring threads read the same few bytes, so these loads stay in the first cache.
ORTRAIN_DEVICE Patch patch_at(const Patches& patches, const Pixel& pixel) {
  Pixel corner;
  int64_t first = 0;
  bool is_inside = true;
  ORTRAIN_FOR_LANES(axis, kPixelAxes) {
    corner[axis] = pixel[axis] * patches.stride[axis] - patches.pad[axis] - patches.box.origin[axis];
    is_inside = is_inside && corner[axis] >= 0 && corner[axis] + patches.span[axis] <= patches.box.extent[axis];
    first = first * patches.box.extent[axis] + corner[axis];
  }
  uint32_t present = (1U << patches.depth) - 1;
  ORTRAIN_KEEP_LOOP for (int j = 0; j < patches.depth && !is_inside; ++j) {
    ORTRAIN_FOR_LANES(axis, kPixelAxes) {
      const int64_t position = corner[axis] + patches.reach[j][axis];
      if (position < 0 || position >= patches.box.extent[axis]) present &= ~(1U << j);
    }
  }
  Patch patch{};
  ORTRAIN_FOR_LANES(j, kDepth) {
    if ((present >> j & 1) != 0) patch[j] = load_one(patches.x, first * patches.channels + patches.offset[j]);
  }
  return patch;
}

ORTRAIN_OUTLINED Packet weights_at(const Widening& work, int j, int64_t channel, int count) {
  Packet weights{};
  ORTRAIN_FOR_LANES(i, kPacket) {
    if (i < count) weights[i] = load_one(work.weight, j * work.depth_stride + (channel + i) * work.channel_stride);
  }
  return weights;
}

template <typename Packets>
struct Widen {
  static ORTRAIN_DEVICE MomentSums run(const Widening& work, const Column& column) {
    Packet weights[kDepth];
    ORTRAIN_FOR_LANES(j, kDepth)
    weights[j] = weights_at(work, j, column.channel, j < work.patches.depth ? column.count : 0);
    const AffineLanes<Packets> epilogue(work.epilogue, 0, column.channel, column.count);
    MomentSums sums;
    PixelWalk walk(work.box, column);
    ORTRAIN_KEEP_LOOP for (int64_t pixel = column.first; pixel < column.end; pixel += column.step) {
      const Patch patch = patch_at(work.patches, walk.take());
      Packet y = epilogue.shift;
      ORTRAIN_FOR_LANES(j, kDepth) { ORTRAIN_FOR_LANES(i, kPacket) y[i] += patch[j] * weights[j][i]; }
      y = rounded(activated(epilogue.activation, y), Packets::type_of(work.result));
      Packets::store(work.result, pixel * work.shape.channels + column.channel, column.count, y);
      sums.add(y);
    }
    return sums;
  }
};

// A thread takes all the channels of a few pixels, which share each load of the parameters.
template <typename Packets>
struct Thin {
  static constexpr int kPixels = Packets::kRegular ? 4 : 1;
  static constexpr int kResults = Thinning::kMostResults;

  static ORTRAIN_HOST_DEVICE int64_t threads_per_sample(const Thinning& work) {
    return (work.pixels + kPixels - 1) / kPixels;
  }

  static ORTRAIN_DEVICE void run(const Thinning& work, int64_t index) {
    const int64_t step = threads_per_sample(work);
    const int64_t sample = index / step;
    const int64_t first = sample * work.pixels + index % step;
    const int64_t end = (sample + 1) * work.pixels;
    float sums[kPixels][kResults] = {};
    ORTRAIN_KEEP_LOOP for (int64_t channel = 0; channel < work.channels; channel += kPacket) {
      const int count = lanes_before(work.channels, channel);
      Packet x[kPixels];
      ORTRAIN_FOR_LANES(p, kPixels) {
        x[p] =
            Packets::load(work.x, (first + p * step < end ? first + p * step : first) * work.channels + channel, count);
      }
      const AffineLanes<Packets> source(work.source, sample, channel, count);
      ORTRAIN_FOR_LANES(p, kPixels) x[p] = source.values(x[p]);
      ORTRAIN_FOR_LANES(k, kResults) {
        if (k >= work.results) break;
        const Packet weights = Packets::load(work.weight, k * work.channels + channel, count);
        ORTRAIN_FOR_LANES(i, kPixels * kPacket)
        sums[i / kPacket][k] += x[i / kPacket][i % kPacket] * weights[i % kPacket];
      }
    }
    const AffineLanes<AnyPackets> epilogue(work.epilogue, 0, 0, work.results);
    ORTRAIN_FOR_LANES(p, kPixels) {
      if (first + p * step >= end) break;
      Packet y{};
      ORTRAIN_FOR_LANES(k, kResults) y[k] = sums[p][k];
      y = epilogue.values(y);
      ORTRAIN_FOR_LANES(k, kResults) {
        if (k < work.results) store_one(work.result, (first + p * step) * work.results + k, y[k]);
      }
    }
  }
};

template <typename Packets>
struct Correlate {
  static ORTRAIN_DEVICE void run(const ThinGradient& work, const Column& column) {
    const Columns& shape = work.shape;
    const GradientLanes<Packets> through(work.source, work.line, column);
    const bool has_dy = work.dy.data != nullptr;
    const auto fetch = [&](int64_t pixel) {
      const int64_t index = pixel * shape.channels + column.channel;
      return PacketPair{Packets::load(work.x, index, column.count),
                        has_dy ? Packets::load(work.dy, index, column.count) : Packet{}};
    };
    Packet sums[kDepth] = {};
    PixelWalk walk(work.box, column);
    for_pixels<Packets, 2>(column, fetch, [&](int64_t /*pixel*/, const PacketPair& pair) {
      const Patch patch = patch_at(work.patches, walk.take());
      const Packet wide = has_dy ? through(pair.other, pair.x) : through.affine.values(pair.x);
      ORTRAIN_FOR_LANES(j, kDepth) { ORTRAIN_FOR_LANES(i, kPacket) sums[j][i] += patch[j] * wide[i]; }
    });
    const int64_t row = (column.sample * shape.slices + column.slice) * shape.rows + column.row;
    ORTRAIN_FOR_LANES(j, kDepth) {
      if (j >= work.patches.depth) break;
      store_floats(work.partials + (row * work.patches.depth + j) * shape.channels + column.channel, column.count,
                   sums[j]);
    }
  }
};

}  // namespace

void enqueue(const Widening& widening, cudaStream_t stream) {
  choose_packets(widening.shape.channels % kPacket == 0, {widening.result}, {widening.epilogue.shift},
                 [&](auto way) { launch_sums<Widen<decltype(way)>>(widening, stream); });
}

void enqueue(const Thinning& thinning, cudaStream_t stream) {
  choose_packets(thinning.channels % kPacket == 0, {thinning.x, thinning.weight},
                 {thinning.source.scale, thinning.source.shift}, [&](auto way) {
                   using Body = Thin<decltype(way)>;
                   launch_each<Body>(thinning, thinning.samples * Body::threads_per_sample(thinning), stream);
                 });
}

void enqueue(const ThinGradient& gradient, cudaStream_t stream) {
  choose_packets(gradient.shape.channels % kPacket == 0, {gradient.x, gradient.dy},
                 {gradient.source.scale, gradient.source.shift, gradient.line.scale, gradient.line.shift},
                 [&](auto way) { launch_columns<Correlate<decltype(way)>>(gradient, stream); });
}

}  // namespace ortrain::cuda
