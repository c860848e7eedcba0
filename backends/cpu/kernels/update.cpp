// The optimiser's step and dropout: the shared scalar arithmetic, vectorised by the compiler.
#include "ops/update.h"

#include "backends/cpu/kernel.h"
#include "backends/cpu/kernels/walk.h"
#include "ops/dropout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/update.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

// `from` has the gradient, the weight and the slots; `to` the weight and the slots.
template <UpdateRule::Kind kKind>
HWY_FLATTEN void update_as(UpdateRule rule, UpdateStep step, const void* const* from, void* const* to, Range range) {
  constexpr int kSlots = static_cast<int>(kKind);
  rule.kind = kKind;
  const auto* gradients = static_cast<const float*>(from[0]);
  const auto* weights = static_cast<const float*>(from[1]);
  const auto* firsts = static_cast<const float*>(from[1 + std::min(kSlots, 1)]);
  const auto* seconds = static_cast<const float*>(from[1 + kSlots]);
  auto* new_weights = static_cast<float*>(to[0]);
  auto* new_firsts = static_cast<float*>(to[std::min(kSlots, 1)]);
  auto* new_seconds = static_cast<float*>(to[kSlots]);
  const auto update = [&](int64_t i) ORTRAIN_INLINE {
    float weight = weights[i];
    float first = firsts[i];
    float second = seconds[i];
    update_element(rule, step, gradients[i], weight, first, second);
    new_weights[i] = weight;
    if constexpr (kSlots > 0) new_firsts[i] = first;
    if constexpr (kSlots > 1) new_seconds[i] = second;
  };
#pragma omp simd
  for (int64_t i = range.begin; i < range.end; ++i) update(i);
}

void update_range(const UpdateRule& rule, const UpdateStep& step, const void* const* from, void* const* to,
                  Range range) {
  using enum UpdateRule::Kind;
  if (rule.kind == sgd) return update_as<sgd>(rule, step, from, to, range);
  if (rule.kind == momentum) return update_as<momentum>(rule, step, from, to, range);
  update_as<adam>(rule, step, from, to, range);
}

HWY_FLATTEN void drop_run(uint64_t key, float rate, int64_t first_index, int64_t step, int64_t count, const float* x,
                          float* y) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = x[i] * dropout_factor(key, first_index + i * step, rate);
}

}  // namespace
}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::cpu {
namespace {

HWY_EXPORT(update_range);
HWY_EXPORT(drop_run);

class UpdateKernel final : public CpuKernel {
 public:
  explicit UpdateKernel(const KernelRequest& request) : op_(op_of<Update>(request)) {
    for (size_t index = 0; index < request.outputs.size(); index += op_.outputs_per_weight()) {
      starts_.push_back(starts_.back() + request.outputs[index].size());
    }
  }

  std::string name() const override { return "update"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    const UpdateStep step(op_.rule, *input(arguments, 0), *input(arguments, 1), *input<double>(arguments, 2));
    team.run_ranges(starts_.back(), kGrain, [&](Range all) {
      auto weight = std::ranges::upper_bound(starts_, all.begin) - starts_.begin() - 1;
      for (; starts_[weight] < all.end; ++weight) {
        const int64_t start = starts_[weight];
        update(arguments, step, weight,
               intersect({all.begin - start, all.end - start}, {0, starts_[weight + 1] - start}));
      }
    });
  }

  void update(const KernelArguments& arguments, const UpdateStep& step, int64_t weight, Range range) const {
    const void* const* from = &arguments.inputs[Update::kScalars + weight * op_.inputs_per_weight()];
    void* const* to = &arguments.outputs[weight * op_.outputs_per_weight()];
    if (!step.skipped()) return HWY_DYNAMIC_DISPATCH(update_range)(op_.rule, step, from, to, range);
    for (int index = 0; index < op_.outputs_per_weight(); ++index) {
      if (from[1 + index] == to[index]) continue;
      std::copy_n(static_cast<const float*>(from[1 + index]) + range.begin, range.size(),
                  static_cast<float*>(to[index]) + range.begin);
    }
  }

  Update op_;
  Shape starts_{0};  // Of the weights, laid end to end.
};

class DropoutKernel final : public CpuKernel {
 public:
  DropoutKernel(const Dropout& op, const Operand& result)
      : op_(op),
        size_(result.size()),
        corner_(offset_of(result.region, whole(result.whole))),
        walk_(result.shape(), packed_strides(result.whole)) {}

  std::string name() const override { return "dropout"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    const uint64_t key = subkey(*input<uint64_t>(arguments, 1), op_.salt);
    team.run_ranges(size_, kGrain, [&](Range elements) {
      walk_.for_each_run(elements, [&](int64_t index, int64_t unsplit, int64_t count) {
        HWY_DYNAMIC_DISPATCH(drop_run)(key, op_.rate, corner_ + unsplit, walk_.step(), count,
                                       input(arguments, 0) + index, output(arguments) + index);
      });
    });
  }

  Dropout op_;
  int64_t size_;
  int64_t corner_;
  Walk walk_;
};

}  // namespace

KernelPtr make_update(const KernelRequest& request, const Device& /*device*/) {
  return std::make_shared<UpdateKernel>(request);
}

KernelPtr make_dropout(const KernelRequest& request, const Device& /*device*/) {
  return std::make_shared<DropoutKernel>(op_of<Dropout>(request), request.outputs[0]);
}

}  // namespace ortrain::cpu
#endif
