// Resampling, as weighted sums of runs: the last axes, as far as they are only shifted, are contiguous on both sides.
#include "ops/resample.h"

#include <cstring>

#include "backends/cpu/kernel.h"

namespace ortrain::cpu {
namespace {

struct Axis {
  const AxisMap* map = nullptr;
  Range positions{0, 1};
  int64_t first_source = 0;
  int64_t stride = 0;  // Of the input.

  // Calls visit(offset, weight) for each tap of a position, which is counted within the part.
  template <typename Visit>
  void for_each_tap(int64_t index, Visit visit) const {
    const int64_t position = positions.begin + index;
    if (map == nullptr) return visit((position - first_source) * stride, 1.F);
    for (int64_t tap = map->starts[position]; tap < map->starts[position + 1]; ++tap) {
      visit((map->taps[tap].source - first_source) * stride, map->taps[tap].weight);
    }
  }

  // Whether the positions copy consecutive sources.
  bool is_shift() const {
    if (map == nullptr) return true;
    const int64_t first = map->starts[positions.begin];
    for (int64_t i = 0; i < positions.size(); ++i) {
      if (map->starts[positions.begin + i + 1] != first + i + 1) return false;
      if (map->taps[first + i].weight != 1 || map->taps[first + i].source != map->taps[first].source + i) return false;
    }
    return true;
  }
};

template <typename T>
struct Term {
  const T* source;
  T weight;
};

template <typename T>
void add_run(const T* source, T weight, int64_t count, bool first, T* target) {
  if (count == 1) {
    *target = first ? *source * weight : *target + *source * weight;
  } else if (first && weight == 1) {
    std::memcpy(target, source, count * sizeof(T));
  } else if (first) {  // NOLINT(bugprone-branch-clone): it does not look into OpenMP loops.
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) target[i] = source[i] * weight;
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) target[i] += source[i] * weight;
  }
}

class ResampleKernel final : public CpuKernel {
 public:
  ResampleKernel(const KernelRequest& request, const Resample& op)
      : owner_(request.op), dtype_(request.outputs[0].dtype), fill_(op.fill), size_(request.outputs[0].size()) {
    const Operand& source = request.inputs[0];
    if (source.size() == 0) return;
    const Shape strides = packed_strides(source.shape());
    axes_.emplace_back();
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      axes_.push_back({op.maps[axis].get(), request.outputs[0].region[axis], source.region[axis].begin, strides[axis]});
    }
    while (axes_.size() > 1 && axes_.back().stride == run_ && axes_.back().is_shift()) {
      axes_.back().for_each_tap(0, [&](int64_t offset, float /*weight*/) { run_offset_ += offset; });
      run_ *= axes_.back().positions.size();
      axes_.pop_back();
    }
  }

  std::string name() const override { return "resample"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    with_real_type(dtype_, [&]<typename T>(T) {
      T* result = output<T>(arguments);
      if (axes_.empty()) return std::fill(result, result + size_, fill_);
      const int64_t row_size = axes_.back().positions.size() * run_;
      team.run_ranges(size_ / row_size, kGrain / row_size, [&](Range rows) {
        std::vector<Term<T>> terms;
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          terms.clear();
          collect<T>(std::ssize(axes_) - 2, row, {input<T>(arguments, 0) + run_offset_, 1}, terms);
          compute_row(terms, result + row * row_size);
        }
      });
    });
  }

  // Every choice of one tap along the axes up to `axis`, for the row with the given number among them.
  template <typename T>
  void collect(int64_t axis, int64_t row, Term<T> term, std::vector<Term<T>>& terms) const {
    if (axis < 0) return terms.push_back(term);
    const int64_t extent = axes_[axis].positions.size();
    axes_[axis].for_each_tap(row % extent, [&](int64_t offset, float weight) {
      collect<T>(axis - 1, row / extent, {term.source + offset, term.weight * weight}, terms);
    });
  }

  template <typename T>
  void compute_row(const std::vector<Term<T>>& terms, T* target) const {
    const Axis axis = axes_.back();
    for (int64_t index = 0; index < axis.positions.size(); ++index, target += run_) {
      bool first = true;
      axis.for_each_tap(index, [&](int64_t offset, float weight) {
        for (const Term<T>& term : terms) {
          add_run<T>(term.source + offset, term.weight * weight, run_, first, target);
          first = false;
        }
      });
      if (first) std::fill_n(target, run_, fill_);
    }
  }

  OpPtr owner_;  // Of the maps.
  DType dtype_;
  float fill_;
  int64_t size_;
  std::vector<Axis> axes_;  // Those outside the run; none if the input is empty.
  int64_t run_ = 1;
  int64_t run_offset_ = 0;
};

}  // namespace

KernelPtr make_resample(const KernelRequest& request, const Device& /*device*/) {
  return std::make_shared<ResampleKernel>(request, op_of<Resample>(request));
}

}  // namespace ortrain::cpu
