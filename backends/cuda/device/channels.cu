#include "backends/cuda/device/channels.h"

#include <algorithm>

#include "backends/cuda/device/columns.cuh"

namespace ortrain::cuda {
namespace {

struct MapWork {
  ChannelMap map;
  Columns shape;  // Of the target.
  // Where the target's pixels are one run of the source's, the first of them; else -1.
  int64_t run_start;
};

int64_t run_start(const PixelBox& inner, const PixelBox& outer) {
  int64_t start = 0;
  bool must_be_whole = false;
  for (int axis = 0; axis < kPixelAxes; ++axis) {
    const int64_t position = inner.origin[axis] - outer.origin[axis];
    if (position < 0 || position + inner.extent[axis] > outer.extent[axis]) return -1;
    if (must_be_whole && inner.extent[axis] != outer.extent[axis]) return -1;
    must_be_whole = must_be_whole || inner.extent[axis] > 1;
    start = start * outer.extent[axis] + position;
  }
  return start;
}

ORTRAIN_OUTLINED int64_t source_pixel(const ChannelMap& map, int64_t pixel) {
  return index_in(map.source_box, pixel_at(map.target_box, pixel));
}

template <typename Packets>
struct MapChannels {
  struct Fetched {
    Packet x;
    Packet addend;
    bool inside;
  };

  static ORTRAIN_DEVICE void run(const MapWork& work, const Column& column) {
    const ChannelMap& map = work.map;
    const auto store = [&](int64_t pixel, const Packet& values) {
      Packets::store(map.target, pixel * map.target_pitch + column.channel, column.count, values);
    };
    const int count = lanes_before(map.channels, column.channel);
    if (count <= 0 || map.source_box.count() == 0) {
      for (int64_t pixel = column.first; pixel < column.end; pixel += column.step) store(pixel, Packet{});
      return;
    }
    const AffineLanes<Packets> affine(map.affine, column.sample + map.target_box.origin[0] - map.source_box.origin[0],
                                      column.channel, count);
    const auto fetch = [&](int64_t pixel) {
      const int64_t source = work.run_start >= 0 ? work.run_start + pixel : source_pixel(map, pixel);
      Fetched fetched{Packets::load(map.source, (source < 0 ? 0 : source) * map.source_pitch + column.channel, count),
                      {},
                      source >= 0};
      if (map.addend.data != nullptr)
        fetched.addend = Packets::load(map.addend, pixel * map.target_pitch + column.channel, count);
      return fetched;
    };
    // Lanes past `count` are loaded as zeros, and so stay zeros.
    for_pixels<Packets, 2>(column, fetch, [&](int64_t pixel, const Fetched& fetched) {
      if (!fetched.inside) return store(pixel, Packet{});
      Packet sum = affine.linear(fetched.x);
      if (map.gated) return store(pixel, gated(affine.activation, sum, fetched.addend));
      ORTRAIN_FOR_LANES(i, kPacket) sum[i] += fetched.addend[i];
      store(pixel, activated(affine.activation, sum));
    });
  }
};

template <typename Packets>
struct TakeMoments {
  static ORTRAIN_DEVICE MomentSums run(const ChannelMoments& work, const Column& column) {
    const AffineLanes<Packets> affine(work.affine, column.sample, column.channel, column.count);
    const auto index = [&](int64_t pixel) { return pixel * work.shape.channels + column.channel; };
    MomentSums sums;
    for_pixels<Packets, 4>(
        column, [&](int64_t pixel) { return Packets::load(work.x, index(pixel), column.count); },
        [&](int64_t pixel, Packet x) {
          if (work.maps) {
            // The statistics are those of what later kernels will read.
            x = rounded(affine.values(x), Packets::type_of(work.x));
            Packets::store(work.x, index(pixel), column.count, x);
          }
          sums.add(x);
        });
    return sums;
  }
};

// The two ways to a packet of a ChannelGradient's dy.
template <typename Packets>
struct StoredGradient {
  static constexpr int kAtOnce = 2;

  ORTRAIN_DEVICE StoredGradient(const ChannelGradient& /*work*/, const Column& /*column*/) {}

  ORTRAIN_DEVICE Packet operator()(const ChannelGradient& work, const Column& column, int64_t pixel) const {
    return Packets::load(work.dy, pixel * work.shape.channels + column.channel, column.count);
  }
};

template <typename Packets>
struct ProjectedGradient {
  static constexpr int kAtOnce = 4;  // A pixel has only one wide load.

  ORTRAIN_DEVICE ProjectedGradient(const ChannelGradient& work, const Column& column) {
    ORTRAIN_FOR_LANES(k, ChannelGradient::kMostProjected) {
      if (k < work.projected)
        weights[k] = Packets::load_parameters(work.projection + k * work.shape.channels + column.channel, column.count);
    }
  }

  ORTRAIN_DEVICE Packet operator()(const ChannelGradient& work, const Column& /*column*/, int64_t pixel) const {
    Packet dy{};
    ORTRAIN_FOR_LANES(k, ChannelGradient::kMostProjected) {
      const float factor = k < work.projected ? load_one(work.dy, pixel * work.projected + k) : 0;
      ORTRAIN_FOR_LANES(i, kPacket) dy[i] += factor * weights[k][i];
    }
    return dy;
  }

  Packet weights[ChannelGradient::kMostProjected] = {};
};

// Calls use(index, dy, x).
template <typename Packets, typename Gradient, typename Use>
ORTRAIN_DEVICE void for_gradients(const ChannelGradient& work, const Column& column, Use use) {
  const Gradient gradient(work, column);
  const auto index = [&](int64_t pixel) { return pixel * work.shape.channels + column.channel; };
  for_pixels<Packets, Gradient::kAtOnce>(
      column,
      [&](int64_t pixel) {
        return PacketPair{Packets::load(work.x, index(pixel), column.count), gradient(work, column, pixel)};
      },
      [&](int64_t pixel, const PacketPair& pair) { use(index(pixel), pair.other, pair.x); });
}

template <typename Packets, typename Gradient>
struct SumGradients {
  static ORTRAIN_DEVICE GradientSums run(const ChannelGradient& work, const Column& column) {
    const AffineLanes<Packets> affine(work.affine, column.sample, column.channel, column.count);
    GradientSums sums;
    for_gradients<Packets, Gradient>(work, column, [&](int64_t index, const Packet& dy, const Packet& x) {
      sums.add(x, affine.gate(dy, x));
      if (work.result.data != nullptr) Packets::store(work.result, index, column.count, affine.values(x));
    });
    return sums;
  }
};

template <typename Packets, typename Gradient>
struct DifferentiateChannels {
  static ORTRAIN_DEVICE void run(const ChannelGradient& work, const Column& column) {
    const GradientLanes<Packets> through(work.affine, work.line, column);
    for_gradients<Packets, Gradient>(work, column, [&](int64_t index, const Packet& dy, const Packet& x) {
      Packets::store(work.result, index, column.count, through(dy, x));
    });
  }
};

template <typename Packets, typename Gradient>
void launch_gradient(const ChannelGradient& work, cudaStream_t stream) {
  if (work.sums.workspace != nullptr) return launch_sums<SumGradients<Packets, Gradient>>(work, stream);
  launch_columns<DifferentiateChannels<Packets, Gradient>>(work, stream);
}

struct JoinWork {
  Columns shape;
  SliceSums sums;
};

// A block adds up the slices of kColumns of the results, which are numbered as [sample][which][channel].
struct JoinSlices {
  static constexpr int kColumns = 4;
  static constexpr int kRows = kBlock / kColumns;

  struct Shared {
    double sums[kBlock];
  };

  struct Place {
    ORTRAIN_DEVICE Place(const JoinWork& work, int64_t block, int thread) {
      const int64_t result = block * kColumns + thread % kColumns;
      channel = result % work.shape.channels;
      which = static_cast<int>(result / work.shape.channels % work.sums.count);
      sample = result / work.shape.channels / work.sums.count;
    }

    int64_t channel;
    int which;
    int64_t sample;
  };

  static ORTRAIN_DEVICE void gather(const JoinWork& work, int64_t block, int thread, Shared& shared) {
    const Place place(work, block, thread);
    if (place.sample >= work.shape.samples) return;
    double total = 0;
    for (int64_t slice = thread / kColumns; slice < work.shape.slices; slice += kRows) {
      total += read(work.sums.partial(work.shape, place.sample, slice, place.which, place.channel));
    }
    shared.sums[thread] = total;
  }

  static ORTRAIN_DEVICE void finish(const JoinWork& work, int64_t block, int thread, Shared& shared) {
    const Place place(work, block, thread);
    const Array& output = work.sums.results[place.which];
    if (thread >= kColumns || place.sample >= work.shape.samples || output.data == nullptr) return;
    double total = 0;
    for (int row = 0; row < kRows; ++row) total += shared.sums[row * kColumns + thread];
    store(output, place.sample * work.shape.channels + place.channel, 1, Single{{total}});
  }
};

}  // namespace

Columns::Columns(int64_t samples, int64_t pixels, int64_t channels, Runs runs, int lanes)
    : samples(samples), pixels(pixels), channels(channels) {
  constexpr int64_t kWarp = 32;
  const int64_t packets = ceil_div(channels, lanes);
  columns = static_cast<int>(std::clamp<int64_t>(packets, 1, std::max(kWarp, kBlock / std::max<int64_t>(pixels, 1))));
  rows = kBlock / columns;
  tiles = ceil_div(packets, columns);
  const int64_t wanted =
      std::min(ceil_div(pixels, rows * runs.shortest), runs.blocks / std::max<int64_t>(tiles * samples, 1));
  slices = std::max({int64_t{1}, wanted, ceil_div(pixels, rows * runs.longest)});
}

void join_slices(const Columns& shape, const SliceSums& sums, cudaStream_t stream) {
  launch_blocks<JoinSlices>(JoinWork{shape, sums},
                            ceil_div(shape.samples * sums.count * shape.channels, JoinSlices::kColumns), stream);
}

ChannelMap packed_map(Array source, Array target, const PixelBox& box, int64_t channels) {
  return {.source = source,
          .source_box = box,
          .source_pitch = channels,
          .target = target,
          .target_box = box,
          .target_pitch = channels,
          .channels = channels,
          .target_channels = channels};
}

void enqueue(const ChannelMap& map, cudaStream_t stream) {
  if (map.target_box.count() == 0) return;
  const int64_t samples = map.affine.sample_stride == 0 ? 1 : map.target_box.extent[0];
  const MapWork work{map,
                     {samples, map.target_box.count() / samples, map.target_channels, Columns::kMapping},
                     run_start(map.target_box, map.source_box)};
  const bool whole_packets = (map.channels | map.target_channels | map.source_pitch | map.target_pitch) % kPacket == 0;
  choose_packets(whole_packets, {map.source, map.target, map.addend}, {map.affine.scale, map.affine.shift},
                 [&](auto way) { launch_columns<MapChannels<decltype(way)>>(work, stream); });
}

void enqueue(const ChannelMoments& moments, cudaStream_t stream) {
  choose_packets(moments.shape.channels % kPacket == 0, {moments.x}, {moments.affine.scale, moments.affine.shift},
                 [&](auto way) { launch_sums<TakeMoments<decltype(way)>>(moments, stream); });
}

void enqueue(const ChannelGradient& gradient, cudaStream_t stream) {
  const bool is_projected = gradient.projection != nullptr;
  choose_packets(
      gradient.shape.channels % kPacket == 0, {gradient.x, is_projected ? Array() : gradient.dy, gradient.result},
      {gradient.affine.scale, gradient.affine.shift, gradient.line.scale, gradient.line.shift, gradient.projection},
      [&](auto way) {
        using Packets = decltype(way);
        if (is_projected) return launch_gradient<Packets, ProjectedGradient<Packets>>(gradient, stream);
        launch_gradient<Packets, StoredGradient<Packets>>(gradient, stream);
      });
}

}  // namespace ortrain::cuda
