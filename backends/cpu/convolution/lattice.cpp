#include "backends/cpu/convolution/lattice.h"

namespace ortrain::cpu {

Phase forward_phase(const Window3& window, int64_t channels) {
  const bool spans = channels < kLine && window[2].dilation == 1 && window[2].size * channels <= kLongestSpan;
  Phase phase;
  for (int64_t tap = 0; tap < volume(sizes_of(window)); ++tap) {
    phase.taps.push_back(tap);
    const Point at = Place(tap, sizes_of(window)).at;
    if (spans && at[2] > 0) continue;
    Footing source{.span = spans ? window[2].size : 1};
    for (int axis = 0; axis < 3; ++axis) {
      source.offset[axis] = at[axis] * window[axis].dilation - window[axis].pad;
      source.step[axis] = window[axis].stride;
    }
    phase.sources.push_back(source);
  }
  return phase;
}

// Lattice point j stands for the strided position p = j + floor(pad / stride), and in phase r for the dense position
// p * stride + r - pad. That one is tap k of the strided position p + (r - k * dilation) / stride, if that is whole.
std::vector<Phase> backward_phases(const Window3& window) {
  const Point strides{window[0].stride, window[1].stride, window[2].stride};
  std::vector<Phase> phases(volume(strides));
  for (int64_t number = 0; number < std::ssize(phases); ++number) {
    Phase& phase = phases[number];
    const Point remainder = Place(number, strides).at;
    Point first;
    for (int axis = 0; axis < 3; ++axis) {
      first[axis] = floor_div(window[axis].pad, strides[axis]);
      phase.result.offset[axis] = first[axis] * strides[axis] + remainder[axis] - window[axis].pad;
    }
    phase.result.step = strides;
    for (int64_t tap = 0; tap < volume(sizes_of(window)); ++tap) {
      Footing source;
      bool whole = true;
      for (int axis = 0; axis < 3; ++axis) {
        const int64_t distance = remainder[axis] - Place(tap, sizes_of(window)).at[axis] * window[axis].dilation;
        source.offset[axis] = first[axis] + distance / strides[axis];
        whole = whole && distance % strides[axis] == 0;
      }
      if (!whole) continue;
      phase.sources.push_back(source);
      phase.taps.push_back(tap);
    }
  }
  return phases;
}

Lattice::Lattice(const Grid& result, const Footing& first_phase) : samples(result.samples) {
  for (int axis = 0; axis < 3; ++axis) {
    extents[axis] = ceil_div(result.extents[axis] - first_phase.offset[axis], first_phase.step[axis]);
  }
}

void PointBlock::assign(const Lattice& lattice, Range points) {
  rows_.clear();
  size_ = points.size();
  for (int64_t point = points.begin; point < points.end; point += rows_.back().count) {
    const Place place(point, lattice.extents);
    rows_.push_back({place.sample, place.at, std::min(points.end - point, lattice.extents[2] - place.at[2])});
  }
}

void PointBlock::gather(const Input& input, const std::vector<Footing>& sources, float* patches, int64_t stride) const {
  for (const Footing& source : sources) {
    for_each_row(source, [&](const Row& row, int64_t first) {
      if (source.span > 1) return read_spans(input, row, source.span, patches + first * stride, stride);
      read_row(input, row, {0, input.channels}, patches + first * stride, stride);
    });
    patches += source.span * input.channels;
  }
}

void PointBlock::look_ahead(const Input& input, const std::vector<Footing>& sources, Lookahead& lookahead) const {
  for (const Footing& source : sources) {
    // Taps along the width touch the same memory.
    if (source.offset[2] != sources[0].offset[2]) continue;
    for_each_row(source, [&](const Row& row, int64_t /*first*/) { cpu::look_ahead(input, row, lookahead); });
  }
}

int64_t patch_stride_for(int64_t floats, const std::vector<Footing>& sources) {
  if (!sources.empty() && sources[0].span > 1) floats += kLine;
  if (floats <= kPanel) return floats <= kPanel / 2 ? kPanel / 2 : kPanel;
  return (padded(floats) / kLine | 1) * kLine;
}

}  // namespace ortrain::cpu
