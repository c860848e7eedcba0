// The weight's gradient where each channel has one filter of its own. oneDNN has a fast kernel only for 3x3.
#include "backends/cpu/convolution/methods.h"
#include "backends/cpu/convolution/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/convolution/depthwise_gradient.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

// Adds a row's products to the sums of one row of taps. Pixels and taps are a panel apart, which is computed whole.
void correlate_rows(const float* dy, const float* x, int64_t count, const WindowAxis& axis, float* sums) {
  constexpr int kVectors = 4;
  for (int64_t tap = 0; tap < axis.size; ++tap) {
    for (int64_t first = 0; first < kPanel; first += kVectors * kLanes) {
      const auto for_each_sum = [&](auto body) ORTRAIN_INLINE {
#pragma GCC unroll 4
        for (int vector = 0; vector < kVectors; ++vector) body(vector, first + vector * kLanes);
      };
      Floats row_sums[kVectors];
      for_each_sum([&](int vector, int64_t /*channel*/) ORTRAIN_INLINE { row_sums[vector] = splat(0); });
      for (int64_t i = 0; i < count; ++i) {
        const float* pixel = x + (i * axis.stride + tap * axis.dilation) * kPanel;
        for_each_sum([&](int vector, int64_t channel) ORTRAIN_INLINE {
          row_sums[vector] = hn::MulAdd(hn::LoadU(kFloats, dy + i * kPanel + channel),
                                        hn::LoadU(kFloats, pixel + channel), row_sums[vector]);
        });
      }
      for_each_sum([&](int vector, int64_t channel) ORTRAIN_INLINE {
        float* sum = sums + tap * kPanel + channel;
        hn::StoreU(hn::Add(hn::LoadU(kFloats, sum), row_sums[vector]), kFloats, sum);
      });
    }
  }
}

}  // namespace
}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::cpu {
namespace {

HWY_EXPORT(correlate_rows);

// A task sums a strand of the strided side's rows, for a panel of channels.
class DepthwiseWeightGradient final : public CpuKernel {
 public:
  DepthwiseWeightGradient(const KernelRequest& request, const Device& device)
      : problem_(request, op_of<ConvolutionWeightGradient>(request)),
        taps_(volume(sizes_of(problem_.window))),
        rows_(problem_.strided.grid.pixels() / problem_.strided.grid.extents[2]),
        panels_(ceil_div(problem_.groups, kPanel)),
        strands_(std::min(rows_, ceil_div(4 * device.threads, panels_))) {
    sums_ = reserve<float>(taps_ * kPanel, panels_ * strands_);
    workers_ = affordable_workers(request, device, (kRun + dense_run(kRun)) * kPanel * sizeof(float));
    strided_ = reserve<float>(kRun * kPanel, workers_);
    dense_ = reserve<float>(dense_run(kRun) * kPanel, workers_);
  }

  std::string name() const override { return "depthwise"; }

 private:
  static constexpr int64_t kRun = 48;  // Pixels of a row at a time, so that both sides stay in the first cache.

  int64_t dense_run(int64_t count) const { return (count - 1) * problem_.window[2].stride + problem_.window[2].span(); }

  void run(const KernelArguments& arguments, Team& team) const override {
    const Input dense = problem_.dense.bound(arguments);
    const Input strided = problem_.strided.bound(arguments);
    team.run(panels_ * strands_, workers_, [&](int64_t task, int worker) {
      float* sums = sums_.in(arguments, task);
      std::fill_n(sums, taps_ * kPanel, 0.F);
      const Range channels = block(problem_.groups, kPanel, task / strands_);
      const Range rows = share(rows_, strands_, task % strands_);
      const Point& extents = strided.grid.extents;
      for (int64_t number = rows.begin; number < rows.end; ++number) {
        const auto [sample, at] = Place(number * extents[2], extents);
        for (int64_t first = 0; first < extents[2]; first += kRun) {
          const Row row{sample, {at[0], at[1], first}, std::min(kRun, extents[2] - first)};
          read_row(strided, row, channels, strided_.in(arguments, worker), kPanel);
          add_run(dense, row, channels, strided_.in(arguments, worker), dense_.in(arguments, worker), sums);
        }
      }
    });
    team.run_ranges(problem_.groups, kPanel, [&](Range channels) { join_strands(arguments, channels); });
  }

  void add_run(const Input& dense, const Row& row, Range channels, const float* dy, float* x, float* sums) const {
    const Window3& window = problem_.window;
    for (int64_t tap = 0; tap < taps_; tap += window[2].size) {
      const Point offset = Place(tap, sizes_of(window)).at;
      Row source{row.sample, {}, dense_run(row.count)};
      for (int axis = 0; axis < 3; ++axis) {
        source.first[axis] =
            row.first[axis] * window[axis].stride - window[axis].pad + offset[axis] * window[axis].dilation;
      }
      if (!dense.grid.holds(0, source.first[0]) || !dense.grid.holds(1, source.first[1])) continue;
      read_row(dense, source, channels, x, kPanel);
      HWY_DYNAMIC_DISPATCH(correlate_rows)(dy, x, row.count, window[2], sums + tap * kPanel);
    }
  }

  void join_strands(const KernelArguments& arguments, Range channels) const {
    const int64_t first_task = channels.begin / kPanel * strands_;
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        float total = 0;
        for (int64_t strand = 0; strand < strands_; ++strand) {
          total += sums_.in(arguments, first_task + strand)[tap * kPanel + channel - channels.begin];
        }
        output(arguments)[channel * taps_ + tap] = total;
      }
    }
  }

  WeightGradientProblem problem_;
  int64_t taps_;
  int64_t rows_;
  int64_t panels_;
  int64_t strands_;
  int workers_ = 1;
  Scratch<float> sums_;
  Scratch<float> strided_;
  Scratch<float> dense_;
};

}  // namespace

KernelPtr make_depthwise_weight_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<DepthwiseWeightGradient>(request, device);
}

}  // namespace ortrain::cpu
#endif
