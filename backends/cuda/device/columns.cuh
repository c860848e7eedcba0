// A thread's side of Columns.
#pragma once

#include "backends/cuda/device/access.cuh"
#include "backends/cuda/device/columns.h"

namespace ortrain::cuda {

struct Column {
  // A grid has fewer than 2^31 blocks, and dividing 32 bits is several times faster.
  ORTRAIN_DEVICE Column(const Columns& shape, int64_t block, int thread, int lanes = kPacket) {
    const uint32_t rest = static_cast<uint32_t>(block) / static_cast<uint32_t>(shape.tiles);
    sample = rest / static_cast<uint32_t>(shape.slices);
    slice = rest - sample * shape.slices;
    row = thread / shape.columns;
    channel = ((block - rest * shape.tiles) * shape.columns + (thread - row * shape.columns)) * lanes;
    count =
        row < shape.rows && channel < shape.channels ? static_cast<int>(lesser(lanes, shape.channels - channel)) : 0;
    first = sample * shape.pixels + slice * shape.rows + row;
    step = shape.slices * shape.rows;
    end = (sample + 1) * shape.pixels;
  }

  int64_t sample;
  int64_t slice;
  int row;
  int64_t channel;
  int count;  // Of channels; 0 for a thread that has nothing to do.
  // Its pixels, counted over all samples.
  int64_t first;
  int64_t step;
  int64_t end;
};

// Calls use(pixel, fetch(pixel)) in order. With regular packets, kAtOnce fetches are under way before the first is
// used; past the end, an earlier pixel is fetched again and dropped.
template <typename Packets, int kAtOnce, typename Fetch, typename Use>
ORTRAIN_DEVICE void for_pixels(const Column& column, Fetch fetch, Use use) {
  constexpr int kCount = Packets::kRegular ? kAtOnce : 1;
  ORTRAIN_KEEP_LOOP for (int64_t pixel = column.first; pixel < column.end; pixel += kCount * column.step) {
    decltype(fetch(pixel)) fetched[kCount];
    ORTRAIN_FOR_LANES(k, kCount)
    fetched[k] = fetch(pixel + k * column.step < column.end ? pixel + k * column.step : pixel);
    ORTRAIN_FOR_LANES(k, kCount) {
      if (pixel + k * column.step < column.end) use(pixel + k * column.step, fetched[k]);
    }
  }
}

// A column's pixels as positions in a box, with no division after the first.
class PixelWalk {
 public:
  ORTRAIN_DEVICE PixelWalk(const PixelBox& box, const Column& column)
      : box_(box), next_(pixel_at(box, column.first)), step_(pixel_at(box, column.step)) {
    ORTRAIN_FOR_LANES(axis, kPixelAxes) step_[axis] -= box.origin[axis];
  }

  ORTRAIN_DEVICE Pixel take() {
    const Pixel taken = next_;
    bool carry = false;
    ORTRAIN_UNROLL for (int axis = kPixelAxes - 1; axis >= 0; --axis) {
      next_[axis] += step_[axis] + (carry ? 1 : 0);
      carry = axis > 0 && next_[axis] >= box_.origin[axis] + box_.extent[axis];
      if (carry) next_[axis] -= box_.extent[axis];
    }
    return taken;
  }

 private:
  const PixelBox& box_;
  Pixel next_;
  Pixel step_;
};

// Body::run(work, column) for the columns of work.shape.
template <typename Body>
struct EachColumn {
  template <typename Work>
  static ORTRAIN_DEVICE void run(const Work& work, int64_t index) {
    const Column column(work.shape, index / kBlock, static_cast<int>(index % kBlock));
    if (column.count > 0) Body::run(work, column);
  }
};

template <typename Body, typename Work>
void launch_columns(const Work& work, cudaStream_t stream) {
  launch_each<EachColumn<Body>>(work, work.shape.blocks() * kBlock, stream);
}

// A thread's share of the sums of g * x and of g; or, for moments, of x and of its square. It measures x from the first
// value that it sees, so a large mean does not drown the variance. With g = x - k for moments, both kinds come down to
// the sums of g and of g * (x - k).
template <bool kMoments>
struct PairOfSums {
  ORTRAIN_DEVICE void add(const Packet& x, Packet g = {}) {
    if (seen++ == 0) origin = x;
    ORTRAIN_FOR_LANES(i, kPacket) {
      if (kMoments) g[i] = x[i] - origin[i];
      plain[i] += g[i];
      product[i] += g[i] * (x[i] - origin[i]);
    }
  }

  ORTRAIN_DEVICE double total(int which, int i) const {
    const double k = origin[i];
    if (which == 0) return kMoments ? plain[i] + seen * k : product[i] + k * plain[i];
    return kMoments ? product[i] + k * (2.0 * plain[i] + seen * k) : plain[i];
  }

  Packet origin = {};
  Packet plain = {};
  Packet product = {};
  int seen = 0;
};

using MomentSums = PairOfSums<true>;
using GradientSums = PairOfSums<false>;

// Body::run(work, column) gives a PairOfSums, and a block adds those of its rows into work.sums, if that has a
// workspace.
template <typename Body, typename Work>
struct SumColumns {
  struct Shared {
    double sums[2][kPacket][kBlock];
  };

  static ORTRAIN_DEVICE void gather(const Work& work, int64_t block, int thread, Shared& shared) {
    const Column column(work.shape, block, thread);
    if (column.count == 0) return;
    const auto sums = Body::run(work, column);
    ORTRAIN_FOR_LANES(job, 2 * kPacket)
    shared.sums[job / kPacket][job % kPacket][thread] = sums.total(job / kPacket, job % kPacket);
  }

  static ORTRAIN_DEVICE void finish(const Work& work, int64_t block, int thread, Shared& shared) {
    const Columns& shape = work.shape;
    const Column column(shape, block, thread);
    if (work.sums.workspace == nullptr) return;
    for (int job = column.row; job < 2 * kPacket; job += shape.rows) {
      if (job % kPacket >= column.count) continue;
      const double* values = shared.sums[job / kPacket][job % kPacket] + thread % shape.columns;
      double total = 0;
      for (int row = 0; row < shape.rows; ++row) total += values[row * shape.columns];
      write(work.sums.partial(shape, column.sample, column.slice, job / kPacket, column.channel + job % kPacket),
            total);
    }
  }
};

template <typename Body, typename Work>
void launch_sums(const Work& work, cudaStream_t stream) {
  launch_blocks<SumColumns<Body, Work>>(work, work.shape.blocks(), stream);
  if (work.sums.workspace != nullptr) join_slices(work.shape, work.sums, stream);
}

// NormalizeGradient's result, for one packet of channels.
template <typename Packets>
struct GradientLanes {
  ORTRAIN_DEVICE GradientLanes(const Affine& affine, const Affine& line, const Column& column)
      : affine(affine, column.sample, column.channel, column.count),
        line(line, column.sample, column.channel, column.count) {
    if (line.scale == nullptr) this->line.scale = splat<Packet>(0);
  }

  ORTRAIN_DEVICE Packet operator()(const Packet& dy, const Packet& x) const {
    const Packet g = affine.gate(dy, x);
    Packet dx = line.linear(x);
    ORTRAIN_FOR_LANES(i, kPacket) dx[i] += g[i] * affine.scale[i];
    return dx;
  }

  AffineLanes<Packets> affine;
  AffineLanes<Packets> line;
};

struct PacketPair {
  Packet x;
  Packet other;
};

}  // namespace ortrain::cuda
