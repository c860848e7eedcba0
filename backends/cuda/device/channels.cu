#include "backends/cuda/device/channels.h"

#include <algorithm>

#include "backends/cuda/device/access.cuh"

namespace ortrain::cuda {
namespace {

struct MapWork {
  ChannelMap map;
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

template <typename Packets>
struct MapChannels {
  static ORTRAIN_DEVICE void run(const MapWork& work, int64_t index) {
    const ChannelMap& map = work.map;
    const RowPacket<> at(index, map.target_channels);
    const int64_t source =
        work.run_start >= 0 ? work.run_start + at.row : index_in(map.source_box, pixel_at(map.target_box, at.row));
    const int64_t target = at.row * map.target_pitch + at.first;
    const int count = lanes_before(map.channels, at.first);
    auto result = splat<Packet>(0);
    if (source >= 0 && count > 0) {
      const Packet x = Packets::load(map.source, source * map.source_pitch + at.first, count);
      if (map.addend.data != nullptr) result = Packets::load(map.addend, target, count);
      const int64_t sample = map.affine.sample_stride == 0 ? 0 : source / map.source_box.per_sample();
      const AffineLanes<Packets> affine(map.affine, sample, at.first, count);
      // Lanes past `count` are loaded as zeros, and so stay zeros.
      ORTRAIN_FOR_LANES(i, kPacket) result[i] = affine.activation(affine.linear(i, x[i]) + result[i]);
    }
    Packets::store(map.target, target, at.count, result);
  }
};

// A block takes `columns` packets of channels, and `rows` pixels at a time out of one slice of one sample's pixels.
struct SumsWork {
  explicit SumsWork(const ChannelSums& request) : sums(request) {
    // A thread adds in float, which stays exact enough only over a short run.
    constexpr int64_t kLongestRun = 256;
    constexpr int64_t kShortestRun = 8;
    constexpr int64_t kBlocksToFillGpu = 792;  // Whole waves on an H100, at two or three blocks a multiprocessor.
    const int64_t packets = ceil_div(sums.channels, kPacket);
    columns = static_cast<int>(std::min<int64_t>(packets, 32));
    rows = kBlock / columns;
    tiles = ceil_div(packets, columns);
    const int64_t wanted = std::min(ceil_div(sums.pixels, rows * kShortestRun),
                                    std::max<int64_t>(1, kBlocksToFillGpu / (tiles * sums.samples)));
    slices = std::max(wanted, ceil_div(sums.pixels, rows * kLongestRun));
  }

  ChannelSums sums;
  int columns;
  int rows;
  int64_t tiles;
  int64_t slices;

  ORTRAIN_DEVICE double* partial(int64_t sample, int64_t slice, int which, int64_t channel) const {
    return sums.workspace + ((sample * slices + slice) * 2 + which) * sums.channels + channel;
  }
};

template <typename Packets, bool kIsGradient>
struct SumSlices {
  struct Shared {
    double sums[2][kPacket][kBlock];
  };

  struct Place {
    ORTRAIN_DEVICE Place(const SumsWork& work, int64_t block)
        : first_channel(block % work.tiles * work.columns * kPacket),
          slice(block / work.tiles % work.slices),
          sample(block / work.tiles / work.slices) {}

    int64_t first_channel;
    int64_t slice;
    int64_t sample;
  };

  // Gives the values as they were stored, so that the statistics are those of what later kernels read.
  static ORTRAIN_DEVICE Packet map_in_place(const Array& array, int64_t index, int count,
                                            const AffineLanes<Packets>& affine, Packet x) {
    ORTRAIN_FOR_LANES(i, kPacket) x[i] = affine.value(i, x[i]);
    Packets::store(array, index, count, x);
    if (array.dtype != DType::f32) {
      ORTRAIN_FOR_LANES(i, kPacket) x[i] = widen(narrow(x[i], array.dtype), array.dtype);
    }
    return x;
  }

  // A thread measures x from the first value that it sees, so a large mean does not drown the variance. With g = x - k
  // for moments, both kinds come down to the sums of g and of g * (x - k).
  static ORTRAIN_DEVICE void gather(const SumsWork& work, int64_t block, int thread, Shared& shared) {
    const ChannelSums& sums = work.sums;
    const Place place(work, block);
    const int64_t channel = place.first_channel + thread % work.columns * kPacket;
    const int count = lanes_before(sums.channels, channel);
    const int row = thread / work.columns;
    if (count <= 0 || row >= work.rows) return;
    const AffineLanes<Packets> affine(sums.affine, place.sample, channel, count);
    auto origin = splat<Packet>(0);
    Packet plain = origin;
    Packet product = origin;
    int seen = 0;
    const auto take = [&](int64_t index, Packet x, Packet g) {
      if (!kIsGradient && sums.kind == ChannelSums::Kind::moments_after_map)
        x = map_in_place(sums.x, index, count, affine, x);
      if (seen++ == 0) origin = x;
      ORTRAIN_FOR_LANES(i, kPacket) {
        g[i] = kIsGradient ? g[i] * affine.derivative(i, x[i]) : x[i] - origin[i];
        plain[i] += g[i];
        product[i] += g[i] * (x[i] - origin[i]);
      }
    };
    // Four loads are under way before the first is used. Past the end, the first pixel is loaded again and dropped.
    constexpr int kAtOnce = !Packets::kRegular ? 1 : kIsGradient ? 2 : 4;
    const int64_t step = work.slices * work.rows * sums.channels;
    const int64_t end = (place.sample + 1) * sums.pixels * sums.channels;
    int64_t index = (place.sample * sums.pixels + place.slice * work.rows + row) * sums.channels + channel;
    for (; index < end; index += kAtOnce * step) {
      Packet x[kAtOnce];
      Packet dy[kAtOnce] = {};
      ORTRAIN_FOR_LANES(k, kAtOnce) {
        const int64_t at = index + k * step < end ? index + k * step : index;
        x[k] = Packets::load(sums.x, at, count);
        if (kIsGradient) dy[k] = Packets::load(sums.dy, at, count);
      }
      ORTRAIN_FOR_LANES(k, kAtOnce) {
        if (index + k * step < end) take(index + k * step, x[k], dy[k]);
      }
    }
    ORTRAIN_FOR_LANES(i, kPacket) {
      const double k = origin[i];
      shared.sums[0][i][thread] = kIsGradient ? product[i] + k * plain[i] : plain[i] + seen * k;
      shared.sums[1][i][thread] = kIsGradient ? plain[i] : product[i] + k * (2.0 * plain[i] + seen * k);
    }
  }

  static ORTRAIN_DEVICE void finish(const SumsWork& work, int64_t block, int thread, Shared& shared) {
    const Place place(work, block);
    const int column = thread % work.columns;
    for (int job = thread / work.columns; job < 2 * kPacket && thread < work.rows * work.columns; job += work.rows) {
      const int64_t channel = place.first_channel + column * kPacket + job % kPacket;
      if (channel >= work.sums.channels) continue;
      const double* values = shared.sums[job / kPacket][job % kPacket] + column;
      double total = 0;
      for (int row = 0; row < work.rows; ++row) total += values[row * work.columns];
      write(work.partial(place.sample, place.slice, job / kPacket, channel), total);
    }
  }
};

// A block adds up the slices of kColumns of the results, which are numbered as [sample][which][channel].
struct JoinSlices {
  static constexpr int kColumns = 4;
  static constexpr int kRows = kBlock / kColumns;

  struct Shared {
    double sums[kBlock];
  };

  struct Place {
    ORTRAIN_DEVICE Place(const SumsWork& work, int64_t block, int thread) {
      const int64_t result = block * kColumns + thread % kColumns;
      channel = result % work.sums.channels;
      which = static_cast<int>(result / work.sums.channels % 2);
      sample = result / work.sums.channels / 2;
    }

    int64_t channel;
    int which;
    int64_t sample;
  };

  static ORTRAIN_DEVICE void gather(const SumsWork& work, int64_t block, int thread, Shared& shared) {
    const Place place(work, block, thread);
    if (place.sample >= work.sums.samples) return;
    double total = 0;
    for (int64_t slice = thread / kColumns; slice < work.slices; slice += kRows) {
      total += read(work.partial(place.sample, slice, place.which, place.channel));
    }
    shared.sums[thread] = total;
  }

  static ORTRAIN_DEVICE void finish(const SumsWork& work, int64_t block, int thread, Shared& shared) {
    const Place place(work, block, thread);
    const Array& output = work.sums.sums[place.which];
    if (thread >= kColumns || place.sample >= work.sums.samples || output.data == nullptr) return;
    double total = 0;
    for (int row = 0; row < kRows; ++row) total += shared.sums[row * kColumns + thread];
    store(output, place.sample * work.sums.channels + place.channel, 1, Single{{total}});
  }
};

template <typename Packets>
struct DifferentiateChannels {
  static ORTRAIN_DEVICE void run(const ChannelGradient& work, int64_t index) {
    const RowPacket<> at(index, work.channels);
    const int64_t position = at.row * work.channels + at.first;
    const Packet x = Packets::load(work.x, position, at.count);
    Packet dx = Packets::load(work.dy, position, at.count);
    const int64_t sample = work.affine.sample_stride == 0 ? 0 : at.row / work.pixels;
    const AffineLanes<Packets> affine(work.affine, sample, at.first, at.count);
    ORTRAIN_FOR_LANES(i, kPacket) dx[i] *= affine.derivative(i, x[i]) * affine.scale[i];
    if (work.slope != nullptr) {
      const AffineLanes<Packets> statistics({work.slope, work.offset, work.affine.sample_stride}, sample, at.first,
                                            at.count);
      ORTRAIN_FOR_LANES(i, kPacket) dx[i] += statistics.linear(i, x[i]);
    }
    Packets::store(work.dx, position, at.count, dx);
  }
};

}  // namespace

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
  const MapWork work{map, run_start(map.target_box, map.source_box)};
  const bool whole_packets = (map.channels | map.target_channels | map.source_pitch | map.target_pitch) % kPacket == 0;
  choose_packets(whole_packets, {map.source, map.target, map.addend}, {map.affine.scale, map.affine.shift},
                 [&](auto way) {
                   launch_each<MapChannels<decltype(way)>>(
                       work, map.target_box.count() * ceil_div(map.target_channels, kPacket), stream);
                 });
}

int64_t workspace_bytes(const ChannelSums& sums) {
  return sums.samples * SumsWork(sums).slices * 2 * sums.channels * static_cast<int64_t>(sizeof(double));
}

void enqueue(const ChannelSums& sums, cudaStream_t stream) {
  const SumsWork work(sums);
  const int64_t blocks = sums.samples * work.slices * work.tiles;
  choose_packets(sums.channels % kPacket == 0, {sums.x, sums.dy}, {sums.affine.scale, sums.affine.shift},
                 [&](auto way) {
                   if (sums.kind == ChannelSums::Kind::gradient)
                     return launch_blocks<SumSlices<decltype(way), true>>(work, blocks, stream);
                   launch_blocks<SumSlices<decltype(way), false>>(work, blocks, stream);
                 });
  launch_blocks<JoinSlices>(work, ceil_div(sums.samples * 2 * sums.channels, JoinSlices::kColumns), stream);
}

void enqueue(const ChannelGradient& gradient, cudaStream_t stream) {
  const int64_t packets = gradient.samples * gradient.pixels * ceil_div(gradient.channels, kPacket);
  choose_packets(gradient.channels % kPacket == 0, {gradient.x, gradient.dy, gradient.dx},
                 {gradient.affine.scale, gradient.affine.shift, gradient.slope, gradient.offset},
                 [&](auto way) { launch_each<DifferentiateChannels<decltype(way)>>(gradient, packets, stream); });
}

}  // namespace ortrain::cuda
