// LayerNormalize and its gradient. A row is read several times, from the first cache.
#include "ops/layer_normalize.h"

#include "backends/cpu/channel_sums.h"
#include "backends/cpu/kernel.h"
#include "backends/cpu/kernels/opcodes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/layer_normalize.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

// The rows of a batch go through each stage together, since a stage of one row is a long chain of dependent steps.
constexpr int64_t kBatch = 8;

struct RowStatistics {
  Floats mean[kBatch];
  Floats factor[kBatch];  // One over the deviation.

  HWY_INLINE RowStatistics(const LayerNormalize& op, const float* x, int64_t rows, int64_t length) {
    const Floats share = splat(1.F / static_cast<float>(length));
    for (int64_t row = 0; row < rows; ++row) {
      const auto value = [&](int64_t i, auto lanes) ORTRAIN_INLINE { return lanes.load(x + row * length + i); };
      mean[row] = op.centred ? hn::Mul(sum_of_run(length, value), share) : splat(0);
    }
    HWY_ALIGN float factors[std::max(kBatch, kLanes)] = {};
    for (int64_t row = 0; row < rows; ++row) {
      factors[row] = hn::GetLane(sum_of_run(length, [&](int64_t i, auto lanes) ORTRAIN_INLINE {
        const Floats offset = hn::Sub(lanes.load(x + row * length + i), mean[row]);
        return hn::Mul(offset, offset);
      }));
    }
    for (int64_t row = 0; row < rows; row += kLanes) {
      const Floats variance = hn::MulAdd(hn::Load(kFloats, factors + row), share, splat(op.epsilon));
      hn::Store(hn::Div(splat(1), hn::Sqrt(variance)), kFloats, factors + row);
    }
    for (int64_t row = 0; row < rows; ++row) factor[row] = splat(factors[row]);
  }

  HWY_INLINE Floats standardized(int64_t row, Floats x) const { return hn::Mul(hn::Sub(x, mean[row]), factor[row]); }
};

void normalize_positions(const LayerNormalize& op, const KernelArguments& arguments, Range all, int64_t length) {
  const float* gamma = input(arguments, 1);
  const float* beta = input(arguments, 2);
  for (int64_t first = all.begin; first < all.end; first += kBatch) {
    const int64_t rows = std::min(kBatch, all.end - first);
    const float* x = input(arguments, 0) + first * length;
    float* y = output(arguments) + first * length;
    const RowStatistics statistics(op, x, rows, length);
    for (int64_t row = 0; row < rows; ++row) {
      for_each_vector(length, [&](int64_t i, auto lanes) ORTRAIN_INLINE {
        const Floats unit = statistics.standardized(row, lanes.load(x + row * length + i));
        lanes.store(hn::MulAdd(unit, lanes.load(gamma + i), lanes.load(beta + i)), y + row * length + i);
      });
    }
  }
}

// Adds the rows' gradients of gamma, and after them those of beta, to `sums`.
void differentiate_positions(const LayerNormalize& op, const KernelArguments& arguments, Range all, int64_t length,
                             float* sums) {
  const float* gamma = input(arguments, 1);
  const Floats share = splat(1.F / static_cast<float>(length));
  for (int64_t first = all.begin; first < all.end; first += kBatch) {
    const int64_t rows = std::min(kBatch, all.end - first);
    const float* x = input(arguments, 0) + first * length;
    const float* dy = input(arguments, 2) + first * length;
    float* dx = output(arguments) + first * length;
    const RowStatistics statistics(op, x, rows, length);
    const auto unit = [&](int64_t row, int64_t i, auto lanes)
                          ORTRAIN_INLINE { return statistics.standardized(row, lanes.load(x + row * length + i)); };
    Floats level[kBatch];
    Floats tilt[kBatch];
    for (int64_t row = 0; row < rows; ++row) {
      const auto scaled = [&](int64_t i, auto lanes) ORTRAIN_INLINE {
        return hn::Mul(lanes.load(dy + row * length + i), lanes.load(gamma + i));
      };
      level[row] = op.centred ? hn::Mul(share, sum_of_run(length, scaled)) : splat(0);
      tilt[row] = hn::Mul(share, sum_of_run(length, [&](int64_t i, auto lanes) ORTRAIN_INLINE {
                            return hn::Mul(scaled(i, lanes), unit(row, i, lanes));
                          }));
    }
    for_each_vector(length, [&](int64_t i, auto lanes) ORTRAIN_INLINE {
      Floats of_gamma = lanes.load(sums + i);
      Floats of_beta = lanes.load(sums + length + i);
      for (int64_t row = 0; row < rows; ++row) {
        const Floats gradient = lanes.load(dy + row * length + i);
        const Floats value = unit(row, i, lanes);
        of_gamma = hn::MulAdd(gradient, value, of_gamma);
        of_beta = hn::Add(of_beta, gradient);
        const Floats direct = hn::MulSub(gradient, lanes.load(gamma + i), level[row]);
        lanes.store(hn::Mul(hn::NegMulAdd(value, tilt[row], direct), statistics.factor[row]), dx + row * length + i);
      }
      lanes.store(of_gamma, sums + i);
      lanes.store(of_beta, sums + length + i);
    });
  }
}

}  // namespace
}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::cpu {
namespace {

HWY_EXPORT(normalize_positions);
HWY_EXPORT(differentiate_positions);

class LayerNormalizeKernel final : public CpuKernel {
 public:
  explicit LayerNormalizeKernel(const KernelRequest& request)
      : op_(op_of<LayerNormalize>(request)),
        length_(request.inputs[1].size()),
        rows_(request.inputs[0].size() / length_) {}

  std::string name() const override { return "by position"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    team.run_ranges(rows_, kGrain / length_,
                    [&](Range rows) { HWY_DYNAMIC_DISPATCH(normalize_positions)(op_, arguments, rows, length_); });
  }

  LayerNormalize op_;
  int64_t length_;
  int64_t rows_;
};

class LayerNormalizeGradientKernel final : public CpuKernel {
 public:
  LayerNormalizeGradientKernel(const KernelRequest& request, const Device& device)
      : op_(op_of<LayerNormalizeGradient>(request).forward),
        length_(request.inputs[1].size()),
        rows_(request.inputs[0].size() / length_),
        strands_(strands_for(rows_ * length_ / kGrain, device.threads)),
        recent_(reserve<float>(2 * length_, strands_)),
        totals_(reserve<double>(2 * length_, strands_)) {}

  std::string name() const override { return "by position"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    team.run_ranges(strands_, 1, [&](Range strand) { run_strand(arguments, strand.begin); });
    for (int64_t i = 0; i < 2 * length_; ++i) {
      double total = 0;
      for (int64_t strand = 0; strand < strands_; ++strand) total += totals_.in(arguments, strand)[i];
      output(arguments, i < length_ ? 1 : 2)[i % length_] = static_cast<float>(total);
    }
  }

  void run_strand(const KernelArguments& arguments, int64_t strand) const {
    constexpr int64_t kRowsInFloat = 128;
    float* recent = recent_.in(arguments, strand);
    std::fill_n(totals_.in(arguments, strand), 2 * length_, 0.0);
    const Range rows = share(rows_, strands_, strand);
    for (int64_t row = rows.begin; row < rows.end; row += kRowsInFloat) {
      std::fill_n(recent, 2 * length_, 0.F);
      HWY_DYNAMIC_DISPATCH(differentiate_positions)(op_, arguments, intersect(rows, {row, row + kRowsInFloat}), length_,
                                                    recent);
      add_to_sums(recent, 2 * length_, totals_.in(arguments, strand));
    }
  }

  LayerNormalize op_;
  int64_t length_;
  int64_t rows_;
  int64_t strands_;
  Scratch<float> recent_;
  Scratch<double> totals_;
};

}  // namespace

KernelPtr make_layer_normalize(const KernelRequest& request, const Device& /*device*/) {
  return std::make_shared<LayerNormalizeKernel>(request);
}

KernelPtr make_layer_normalize_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<LayerNormalizeGradientKernel>(request, device);
}

}  // namespace ortrain::cpu
#endif
