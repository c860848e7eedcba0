// Moments, Normalize and the two halves of its gradient: one pass over rows of channels each.
#include "ops/normalize.h"

#include "backends/cpu/catalogue.h"
#include "backends/cpu/channel_sums.h"

#ifndef ORTRAIN_CPU_NORMALIZE_ROWS
#define ORTRAIN_CPU_NORMALIZE_ROWS
namespace ortrain::cpu {

// Some pixels of one sample.
struct NormalizeRows {
  int64_t count = 0;
  int64_t channels = 0;
  float slope = 1;
  std::array<const float*, 6> inputs{};
  float* result = nullptr;
  double* sums = nullptr;
};

}  // namespace ortrain::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/normalize.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

// Calls body(first, end, channel, lanes) for a vector of channels in a few rows, which start at the offsets from
// `first` to `end`. Few enough rows that they are still read as streams, and summed well in single precision.
template <typename Body>
HWY_INLINE void for_each_column(const NormalizeRows& rows, Body body) {
  constexpr int64_t kRows = 8;
  for (int64_t row = 0; row < rows.count; row += kRows) {
    const int64_t end = std::min(rows.count, row + kRows) * rows.channels;
    for_each_vector(rows.channels, [&](int64_t channel, auto lanes)
                                       ORTRAIN_INLINE { body(row * rows.channels + channel, end, channel, lanes); });
  }
}

void moments_rows(NormalizeRows rows) {
  const float* x = rows.inputs[0];
  for_each_column(rows, [&](int64_t first, int64_t end, int64_t channel, auto lanes) ORTRAIN_INLINE {
    ShiftedMoments moments(lanes.load(x + first));
    for (int64_t i = first; i < end; i += rows.channels) moments.add(lanes.load(x + i));
    moments.add_to(rows.sums + channel, rows.sums + rows.channels + channel, lanes);
  });
}

void normalize_rows(NormalizeRows rows) {
  for_each_column(rows, [&](int64_t first, int64_t end, int64_t channel, auto lanes) ORTRAIN_INLINE {
    const Affine affine(rows.inputs[1], rows.inputs[2], rows.slope, channel, lanes);
    for (int64_t i = first; i < end; i += rows.channels) {
      lanes.store(affine(lanes.load(rows.inputs[0] + i)), rows.result + i);
    }
  });
}

void sums_rows(NormalizeRows rows) {
  const float* x = rows.inputs[1];
  for_each_column(rows, [&](int64_t first, int64_t end, int64_t channel, auto lanes) ORTRAIN_INLINE {
    const Affine affine(rows.inputs[2], rows.inputs[3], rows.slope, channel, lanes);
    // Products are taken about the first row, since most of them cancels against the mean later.
    const Floats origin = lanes.load(x + first);
    Floats products = splat(0);
    Floats gradients = splat(0);
    for (int64_t i = first; i < end; i += rows.channels) {
      const Floats value = lanes.load(x + i);
      const Floats gradient = affine.gate(lanes.load(rows.inputs[0] + i), value);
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
}

void gradient_rows(NormalizeRows rows) {
  for_each_column(rows, [&](int64_t first, int64_t end, int64_t channel, auto lanes) ORTRAIN_INLINE {
    const Affine affine(rows.inputs[2], rows.inputs[3], rows.slope, channel, lanes);
    const bool through_statistics = rows.inputs[4] != nullptr;
    const Floats slope = through_statistics ? lanes.load(rows.inputs[4] + channel) : splat(0);
    const Floats offset = through_statistics ? lanes.load(rows.inputs[5] + channel) : splat(0);
    for (int64_t i = first; i < end; i += rows.channels) {
      const Floats x = lanes.load(rows.inputs[1] + i);
      const Floats gradient = affine.gate(lanes.load(rows.inputs[0] + i), x);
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

  // The first `activations` inputs have a row for each pixel, the others one for each sample or for all.
  ChannelKernel(const KernelRequest& request, const Device& device, Pass pass, int activations, float slope)
      : pass_(pass),
        activations_(activations),
        slope_(slope),
        takes_sums_(request.outputs.size() == 2),
        channels_(request.inputs[0].region.back().size()),
        pixels_(request.inputs[0].size() / channels_),
        strands_(strands_for(pixels_ * channels_ / kGrain, device.threads)) {
    const Operand& per_channel = takes_sums_ ? request.outputs[0] : request.inputs.back();
    pixels_per_sample_ = pixels_ / per_channel.region.front().size();
    if (takes_sums_) sums_ = ChannelSums(request.outputs[0], strands_);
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
      NormalizeRows rows{std::min(pixels.end, (sample + 1) * pixels_per_sample_) - pixel, channels_, slope_};
      for (int index = 0; index < std::ssize(arguments.inputs); ++index) {
        rows.inputs[index] = input(arguments, index) + (index < activations_ ? pixel : sample) * channels_;
      }
      if (!takes_sums_) rows.result = output(arguments) + pixel * channels_;
      rows.sums = sums_.of(partials_.in(arguments), strand, sample);
      pass_(rows);
      pixel += rows.count;
    }
  }

  Pass pass_;
  int activations_;
  float slope_;
  bool takes_sums_;
  int64_t channels_;
  int64_t pixels_;
  int64_t strands_;
  int64_t pixels_per_sample_;
  ChannelSums sums_;
  Scratch<double> partials_;
};

float slope_of(const KernelRequest& request) { return op_of<ChannelAffine>(request).activation.slope; }

}  // namespace

KernelPtr make_moments(const KernelRequest& request, const Device& device) {
  return std::make_shared<ChannelKernel>(request, device, HWY_DYNAMIC_POINTER(moments_rows), 1, 1);
}

KernelPtr make_normalize(const KernelRequest& request, const Device& device) {
  return std::make_shared<ChannelKernel>(request, device, HWY_DYNAMIC_POINTER(normalize_rows), 1, slope_of(request));
}

KernelPtr make_normalize_sums(const KernelRequest& request, const Device& device) {
  return std::make_shared<ChannelKernel>(request, device, HWY_DYNAMIC_POINTER(sums_rows), 2, slope_of(request));
}

KernelPtr make_normalize_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<ChannelKernel>(request, device, HWY_DYNAMIC_POINTER(gradient_rows), 2, slope_of(request));
}

}  // namespace ortrain::cpu
#endif
