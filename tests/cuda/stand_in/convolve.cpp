#include "tests/cuda/stand_in/convolve.h"

#include <array>

#include "tests/cuda/stand_in/machine.h"

namespace ortrain::stand_in {
namespace {

using Result = DescribedConvolution::Result;

// A tensor's values in double, with the channels innermost whatever its strides.
struct Unpacked {
  Unpacked(const StridedTensor& tensor, bool is_result, bool to_tf32)
      : channels(tensor.extents[1]),
        spatial(tensor.extents.begin() + 2, tensor.extents.end()),
        positions(element_count(spatial)) {
    offsets.reserve(element_count(tensor.extents));
    values.reserve(offsets.capacity());
    for (int64_t pixel = 0; pixel < tensor.extents[0] * positions; ++pixel) {
      int64_t offset = 0;
      int64_t rest = pixel;
      for (size_t axis = spatial.size(); axis-- > 0; rest /= spatial[axis]) {
        offset += rest % spatial[axis] * tensor.strides[axis + 2];
      }
      for (int64_t channel = 0; channel < channels; ++channel) {
        offsets.push_back(offset + rest * tensor.strides[0] + channel * tensor.strides[1]);
        const double value = is_result ? 0 : read_element(tensor.data, tensor.dtype, offsets.back());
        values.push_back(to_tf32 ? stand_in::to_tf32(value) : value);
      }
    }
  }

  double* pixel(int64_t outer, int64_t position) { return values.data() + (outer * positions + position) * channels; }

  int64_t channels;
  Shape spatial;
  int64_t positions;
  std::vector<int64_t> offsets;
  std::vector<double> values;
};

// The position of x that a tap of the filter meets at a position of y; -1 in the padding.
int64_t position_met(const DescribedConvolution& convolution, const Unpacked& x, const Unpacked& w, const Unpacked& y,
                     int64_t position, int64_t tap) {
  int64_t result = 0;
  int64_t step = 1;
  for (size_t axis = x.spatial.size(); axis-- > 0; step *= x.spatial[axis]) {
    const int64_t k = convolution.flips ? w.spatial[axis] - 1 - tap % w.spatial[axis] : tap % w.spatial[axis];
    const int64_t at =
        position % y.spatial[axis] * convolution.stride[axis] - convolution.pad[axis] + k * convolution.dilation[axis];
    if (at < 0 || at >= x.spatial[axis]) return -1;
    result += at * step;
    position /= y.spatial[axis];
    tap /= w.spatial[axis];
  }
  return result;
}

// All three results are derivatives of the sum of x * w * y.
void accumulate(Result result, double* x, double* w, double& y, int64_t count) {
  const double factor = y;
  if (result == Result::y) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t c = 0; c < count; ++c) sum += x[c] * w[c];
    y += sum;
  } else {
    double* target = result == Result::x ? x : w;
    const double* other = result == Result::x ? w : x;
#pragma omp simd
    for (int64_t c = 0; c < count; ++c) target[c] += other[c] * factor;
  }
}

bool overlap(const StridedTensor& a, const StridedTensor& b) {
  const auto* first = static_cast<const std::byte*>(a.data);
  const auto* second = static_cast<const std::byte*>(b.data);
  return first < second + b.bytes() && second < first + a.bytes();
}

}  // namespace

int64_t StridedTensor::bytes() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < extents.size(); ++axis) last += (extents[axis] - 1) * strides[axis];
  return (last + 1) * size_of(dtype);
}

void convolve(const DescribedConvolution& convolution) {
  const Result result = convolution.result;
  const std::array tensors{&convolution.x, &convolution.w, &convolution.y};
  const StridedTensor& target = *tensors[static_cast<int>(result)];
  for (const StridedTensor* tensor : tensors) {
    demand(tensor == &target || !overlap(*tensor, target), "a convolution's result overlaps its operand");
  }
  Unpacked x(convolution.x, result == Result::x, convolution.rounds_to_tf32);
  Unpacked w(convolution.w, result == Result::w, convolution.rounds_to_tf32);
  Unpacked y(convolution.y, result == Result::y, convolution.rounds_to_tf32);
  const int64_t filters_per_group = y.channels / (x.channels / w.channels);
  for (int64_t pixel = 0; pixel < convolution.y.extents[0] * y.positions; ++pixel) {
    for (int64_t tap = 0; tap < w.positions; ++tap) {
      const int64_t met = position_met(convolution, x, w, y, pixel % y.positions, tap);
      if (met < 0) continue;
      double* seen = x.pixel(pixel / y.positions, met);
      for (int64_t k = 0; k < y.channels; seen += w.channels) {
        for (const int64_t group_end = k + filters_per_group; k < group_end; ++k) {
          accumulate(result, seen, w.pixel(k, tap), y.pixel(0, pixel)[k], w.channels);
        }
      }
    }
  }
  const Unpacked& sums = *std::array{&x, &w, &y}[static_cast<int>(result)];
  for (size_t i = 0; i < sums.values.size(); ++i) {
    const int64_t offset = sums.offsets[i];
    const double before =
        convolution.beta == 0 ? 0 : convolution.beta * read_element(target.data, target.dtype, offset);
    write_element(target.data, target.dtype, offset, convolution.alpha * sums.values[i] + before);
  }
}

}  // namespace ortrain::stand_in
