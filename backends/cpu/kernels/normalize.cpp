// Moments, Normalize and the two halves of its gradient: one pass over rows of channels each.
#include "ops/normalize.h"

#include "backends/cpu/channel_sums.h"
#include "backends/cpu/kernel.h"
#include "backends/cpu/kernels/normalize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/normalize.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

// Calls body(pixels, channel, lanes) for a vector of channels in a few pixels. Few enough that they are still read as
// streams, and summed well in single precision.
template <typename Body>
HWY_INLINE void for_each_column(const NormalizeRows& rows, Body body) {
  constexpr int64_t kRows = 8;
  constexpr int64_t kAhead = 512;
  const bool has_dy = rows.inputs[3] != nullptr;
  const float* const streams[] = {rows.projected == 0 ? rows.inputs[0] : nullptr, has_dy ? rows.inputs[1] : nullptr,
                                  rows.result};
  for (int64_t row = 0; row < rows.count; row += kRows) {
    const Range pixels{row, std::min(rows.count, row + kRows)};
    for_each_vector(rows.channels, [&](int64_t channel, auto lanes) ORTRAIN_INLINE {
      // Columns hide the streams from the processor's own fetching. Each fetches its share of the next pixels.
      const int64_t ahead = std::max(pixels.end * rows.channels, row * rows.channels + kAhead) + channel * kRows;
      for (const float* stream : streams) {
        for (int64_t i = 0; i < kRows * kLanes && stream != nullptr; i += 16) __builtin_prefetch(stream + ahead + i);
      }
      body(pixels, channel, lanes);
    });
  }
}

// The same, with the Affine of the scale and shift that start at input `scale` as a last argument.
template <typename Body>
HWY_INLINE void for_each_column(const NormalizeRows& rows, int scale, Body body) {
  with_activation(rows.activation, [&](auto activation) ORTRAIN_INLINE {
    for_each_column(rows, [&](Range pixels, int64_t channel, auto lanes) ORTRAIN_INLINE {
      body(pixels, channel, lanes, Affine(rows.inputs[scale], rows.inputs[scale + 1], activation, channel, lanes));
    });
  });
}

template <typename Lanes>
HWY_INLINE Floats dy_at(const NormalizeRows& rows, int64_t pixel, int64_t channel, Lanes lanes) {
  if (rows.projected == 0) return lanes.load(rows.inputs[0] + pixel * rows.channels + channel);
  Floats sum = splat(0);
  for (int64_t k = 0; k < rows.projected; ++k) {
    sum = hn::MulAdd(splat(rows.inputs[0][pixel * rows.projected + k]),
                     lanes.load(rows.projection + k * rows.channels + channel), sum);
  }
  return sum;
}

void moments_rows(NormalizeRows rows) {
  for_each_column(rows, [&](Range pixels, int64_t channel, auto lanes) ORTRAIN_INLINE {
    const float* x = rows.inputs[0] + channel;
    ShiftedMoments moments(lanes.load(x + pixels.begin * rows.channels));
    for (int64_t i = pixels.begin; i < pixels.end; ++i) moments.add(lanes.load(x + i * rows.channels));
    moments.add_to(rows.sums + channel, rows.sums + rows.channels + channel, lanes);
  });
}

void normalize_rows(NormalizeRows rows) {
  for_each_column(rows, 1, [&](Range pixels, int64_t channel, auto lanes, const auto& affine) ORTRAIN_INLINE {
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      const int64_t i = pixel * rows.channels + channel;
      lanes.store(affine(lanes.load(rows.inputs[0] + i)), rows.result + i);
    }
  });
}

void sums_rows(NormalizeRows rows) {
  const float* x = rows.inputs[1];
  for_each_column(rows, 2, [&](Range pixels, int64_t channel, auto lanes, const auto& affine) ORTRAIN_INLINE {
    // Products are taken about the first row, since most of them cancels against the mean later.
    const int64_t first = pixels.begin * rows.channels + channel;
    const Floats origin = lanes.load(x + first);
    Floats products = splat(0);
    Floats gradients = splat(0);
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      const Floats value = lanes.load(x + pixel * rows.channels + channel);
      const Floats gradient = affine.gate(dy_at(rows, pixel, channel, lanes), value);
      products = hn::MulAdd(gradient, hn::Sub(value, origin), products);
      gradients = hn::Add(gradients, gradient);
    }
    HWY_ALIGN float product[kLanes], gradient[kLanes];
    hn::Store(products, kFloats, product);
    hn::Store(gradients, kFloats, gradient);
    double* product_sums = rows.sums + channel;
    double* gradient_sums = product_sums + rows.channels;
#pragma omp simd
    for (int64_t i = 0; i < lanes.count; ++i) {
      product_sums[i] += product[i] + static_cast<double>(gradient[i]) * x[first + i];
      gradient_sums[i] += gradient[i];
    }
  });
  if (rows.result != nullptr) {
    normalize_rows(
        {rows.count, rows.channels, rows.activation, {x, rows.inputs[2], rows.inputs[3]}, nullptr, 0, rows.result});
  }
}

void gradient_rows(NormalizeRows rows) {
  for_each_column(rows, 2, [&](Range pixels, int64_t channel, auto lanes, const auto& affine) ORTRAIN_INLINE {
    const bool through_statistics = rows.inputs[4] != nullptr;
    const Floats slope = through_statistics ? lanes.load(rows.inputs[4] + channel) : splat(0);
    const Floats offset = through_statistics ? lanes.load(rows.inputs[5] + channel) : splat(0);
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      const int64_t i = pixel * rows.channels + channel;
      const Floats x = lanes.load(rows.inputs[1] + i);
      const Floats gradient = affine.gate(dy_at(rows, pixel, channel, lanes), x);
      lanes.store(hn::MulAdd(gradient, affine.scale, hn::MulAdd(x, slope, offset)), rows.result + i);
    }
  });
}

}  // namespace
}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::cpu {
namespace {

HWY_EXPORT(moments_rows);
HWY_EXPORT(normalize_rows);
HWY_EXPORT(sums_rows);
HWY_EXPORT(gradient_rows);

class ChannelKernel final : public CpuKernel {
 public:
  using Pass = void (*)(NormalizeRows);

  // The inputs up to `x` have a row for each pixel, the others one for each sample or for all.
  ChannelKernel(const KernelRequest& request, const Device& device, Pass pass, int x, const ChannelAffine& op)
      : pass_(pass),
        x_(x),
        activation_(op.activation),
        projected_(op.projected ? request.inputs[0].region.back().size() : 0),
        channels_(request.inputs[x].region.back().size()),
        pixels_(request.inputs[x].size() / channels_),
        strands_(strands_for(pixels_ * channels_ / kGrain, device.threads)) {
    const bool takes_sums = request.outputs.size() > 1;
    const Operand& per_channel = takes_sums ? request.outputs.back() : request.inputs[x + 1];
    pixels_per_sample_ = pixels_ / per_channel.region.front().size();
    if (takes_sums) sums_ = ChannelSums(per_channel, strands_);
    partials_ = reserve<double>(sums_.size());
  }

  std::string name() const override { return "by channel"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    team.run_ranges(strands_, 1, [&](Range strand) { run_strand(arguments, strand.begin); });
    sums_.merge(partials_.in(arguments), arguments);
  }

  void run_strand(const KernelArguments& arguments, int64_t strand) const {
    sums_.clear(partials_.in(arguments), strand);
    const Range pixels = share(pixels_, strands_, strand);
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const int64_t sample = pixel / pixels_per_sample_;
      NormalizeRows rows{std::min(pixels.end, (sample + 1) * pixels_per_sample_) - pixel, channels_, activation_};
      const int count = static_cast<int>(arguments.inputs.size()) - (projected_ > 0 ? 1 : 0);
      for (int index = 0; index < count; ++index) {
        const int64_t width = index == 0 && projected_ > 0 ? projected_ : channels_;
        rows.inputs[index] = input(arguments, index) + (index <= x_ ? pixel : sample) * width;
      }
      rows.projected = projected_;
      if (projected_ > 0) rows.projection = input(arguments, count);
      if (arguments.outputs.size() != 2) rows.result = output(arguments) + pixel * channels_;
      rows.sums = sums_.of(partials_.in(arguments), strand, sample);
      pass_(rows);
      pixel += rows.count;
    }
  }

  Pass pass_;
  int x_;
  Activation activation_;
  int64_t projected_;
  int64_t channels_;
  int64_t pixels_;
  int64_t strands_;
  int64_t pixels_per_sample_;
  ChannelSums sums_;
  Scratch<double> partials_;
};

}  // namespace

void add_gradient_sums(const NormalizeRows& rows) { HWY_DYNAMIC_DISPATCH(sums_rows)(rows); }

KernelPtr make_moments(const KernelRequest& request, const Device& device) {
  return std::make_shared<ChannelKernel>(request, device, HWY_DYNAMIC_POINTER(moments_rows), 0, Normalize());
}

KernelPtr make_normalize(const KernelRequest& request, const Device& device) {
  return std::make_shared<ChannelKernel>(request, device, HWY_DYNAMIC_POINTER(normalize_rows), 0,
                                         op_of<ChannelAffine>(request));
}

KernelPtr make_normalize_sums(const KernelRequest& request, const Device& device) {
  return std::make_shared<ChannelKernel>(request, device, HWY_DYNAMIC_POINTER(sums_rows), 1,
                                         op_of<ChannelAffine>(request));
}

KernelPtr make_normalize_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<ChannelKernel>(request, device, HWY_DYNAMIC_POINTER(gradient_rows), 1,
                                         op_of<ChannelAffine>(request));
}

}  // namespace ortrain::cpu
#endif
