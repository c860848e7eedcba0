// Max pooling and its gradient, a vector of channels at a time.
#include "ops/max_pool.h"

#include "backends/cpu/channel_sums.h"
#include "backends/cpu/image.h"
#include "backends/cpu/kernels/normalize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/max_pool.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

// The dense pixels that the windows of one strided row look at.
class RowOfWindows {
 public:
  RowOfWindows(const Input& source, const Window3& window, int64_t sample, int64_t z, int64_t y)
      : part_(source.parts[0]),
        columns_(window[2]),
        width_(source.grid.extents[2]),
        channels_(source.channels),
        affine_row_(sample * part_.affine_stride) {
    for (int64_t i = 0; i < window[0].size; ++i) {
      for (int64_t j = 0; j < window[1].size; ++j) {
        const Point at{z * window[0].stride - window[0].pad + i * window[0].dilation,
                       y * window[1].stride - window[1].pad + j * window[1].dilation, 0};
        if (source.grid.holds(0, at[0]) && source.grid.holds(1, at[1])) rows_.push_back(at);
      }
    }
    for (const Point& row : rows_) starts_.push_back(source.pixel(part_, sample, row));
  }

  const std::vector<Point>& rows() const { return rows_; }

  // Calls visit(row, column) for each pixel of the window at x, in row-major order.
  template <typename Visit>
  HWY_INLINE void for_each_tap(int64_t x, Visit visit) const {
    const int64_t first = x * columns_.stride - columns_.pad;
    const Range taps = steps_inside(first, columns_.dilation, columns_.size, width_);
    for (size_t row = 0; row < starts_.size(); ++row) {
      for (int64_t tap = taps.begin; tap < taps.end; ++tap) visit(row, first + tap * columns_.dilation);
    }
  }

  struct Winner {
    Floats value;
    Floats tap;  // Counted in the order of for_each_tap().
  };

  template <typename Lanes>
  HWY_INLINE Winner winner(int64_t x, int64_t channel, Lanes lanes) const {
    const Affine affine(part_.scale, part_.shift, Rectifier(part_.activation.slope), affine_row_ + channel, lanes);
    Winner best{splat(-INFINITY), splat(0)};
    Floats tap = splat(0);
    const bool plain = part_.is_plain();
    for_each_tap(x, [&](size_t row, int64_t column) ORTRAIN_INLINE {
      Floats value = lanes.load(starts_[row] + column * channels_ + channel);
      if (!plain) value = affine(value);
      const auto wins = hn::Or(hn::Gt(value, best.value), hn::IsNaN(value));
      best = {hn::IfThenElse(wins, value, best.value), hn::IfThenElse(wins, tap, best.tap)};
      tap = hn::Add(tap, splat(1));
    });
    return best;
  }

 private:
  const Input::Part& part_;
  WindowAxis columns_;
  int64_t width_;
  int64_t channels_;
  int64_t affine_row_;
  std::vector<Point> rows_;
  std::vector<const float*> starts_;
};

void pool_rows(const Input& source, const Window3& window, const Grid& pooled, Range rows, float* result) {
  const int64_t channels = source.channels;
  const int64_t width = pooled.extents[2];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Place place(row * width, pooled.extents);
    const RowOfWindows windows(source, window, place.sample, place.at[0], place.at[1]);
    for (int64_t x = 0; x < width; ++x) {
      for_each_vector(channels, [&](int64_t channel, auto lanes) ORTRAIN_INLINE {
        lanes.store(windows.winner(x, channel, lanes).value, result + (row * width + x) * channels + channel);
      });
    }
  }
}

// Adds a row of the pooled tensor's gradient to the winners. `targets` has the result's row, or null, for each of the
// windows' rows; `columns` are the result's, in the source's coordinates.
void scatter_row(const RowOfWindows& windows, const float* gradient, int64_t width, int64_t channels,
                 const std::vector<float*>& targets, Range columns) {
  for (int64_t x = 0; x < width; ++x) {
    for_each_vector(channels, [&](int64_t channel, auto lanes) ORTRAIN_INLINE {
      const Floats winner = windows.winner(x, channel, lanes).tap;
      const Floats share = lanes.load(gradient + x * channels + channel);
      Floats tap = splat(0);
      windows.for_each_tap(x, [&](size_t row, int64_t column) ORTRAIN_INLINE {
        if (targets[row] != nullptr && column >= columns.begin && column < columns.end) {
          float* target = targets[row] + (column - columns.begin) * channels + channel;
          lanes.store(hn::Add(lanes.load(target), hn::IfThenElseZero(hn::Eq(tap, winner), share)), target);
        }
        tap = hn::Add(tap, splat(1));
      });
    });
  }
}

// Serves the given planes and rows of one sample of the result, in the source's coordinates.
void scatter_slab(const Input& source, const Window3& window, const Grid& pooled, const float* gradient,
                  const Grid& dense, int64_t sample, Range planes, Range rows, float* result) {
  Point corner;
  for (int axis = 0; axis < 3; ++axis) corner[axis] = dense.origin[axis] - source.grid.origin[axis];
  const Range zs = window[0].strided_range(planes, pooled.extents[0]);
  const Range ys = window[1].strided_range(rows, pooled.extents[1]);
  std::vector<float*> targets;
  for (int64_t z = zs.begin; z < zs.end; ++z) {
    for (int64_t y = ys.begin; y < ys.end; ++y) {
      const RowOfWindows windows(source, window, sample, z, y);
      targets.clear();
      for (const Point& row : windows.rows()) {
        const bool ours = row[0] >= planes.begin && row[0] < planes.end && row[1] >= rows.begin && row[1] < rows.end;
        const int64_t pixel = dense.pixel(sample, {row[0] - corner[0], row[1] - corner[1], 0});
        targets.push_back(ours ? result + pixel * source.channels : nullptr);
      }
      scatter_row(windows, gradient + pooled.pixel(sample, {z, y, 0}) * source.channels, pooled.extents[2],
                  source.channels, targets, {corner[2], corner[2] + dense.extents[2]});
    }
  }
}

}  // namespace
}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::cpu {
namespace {

HWY_EXPORT(pool_rows);
HWY_EXPORT(scatter_slab);

class MaxPoolKernel final : public CpuKernel {
 public:
  MaxPoolKernel(const KernelRequest& request, const MaxPool& op)
      : source_(request, {op.source}, 0),
        window_(local_window3(op.window, request.inputs[0], request.outputs[0])),
        pooled_(request.outputs[0]) {}

  std::string name() const override { return "max pool"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    const Input source = source_.bound(arguments);
    const int64_t width = pooled_.extents[2];
    team.run_ranges(pooled_.pixels() / width, kGrain / (width * source.channels), [&](Range rows) {
      HWY_DYNAMIC_DISPATCH(pool_rows)(source, window_, pooled_, rows, output(arguments));
    });
  }

  Input source_;
  Window3 window_;
  Grid pooled_;
};

// Each task owns a slab of the result, so windows that overlap need no locks and add in a fixed order.
class MaxPoolGradientKernel final : public CpuKernel {
 public:
  MaxPoolGradientKernel(const KernelRequest& request, const Device& device, const MaxPoolGradient& op)
      : source_(request, {op.source}, 1),
        window_(local_window3(op.window, request.inputs[1], request.inputs[0])),
        pooled_(request.inputs[0]),
        dense_(request.outputs[0]),
        addend_input_(op.addend ? op.addend_input() : -1) {
    for (int axis = 0; axis < 2; ++axis) {
      // Windows that straddle two slabs are searched twice.
      slab_[axis] = window_[axis].stride * (window_[axis].span() > window_[axis].stride ? 4 : 1);
    }
    slab_[1] *= ceil_div(kGrain / 4, slab_[0] * slab_[1] * dense_.extents[2] * source_.channels);
    for (int axis = 0; axis < 2; ++axis) slabs_[axis] = ceil_div(dense_.extents[axis], slab_[axis]);
    strands_ = strands_for(dense_.samples * volume(slabs_), device.threads);
    if (op.sums) sums_ = ChannelSums(request.outputs.back(), strands_);
    partials_ = reserve<double>(sums_.size());
  }

  std::string name() const override { return "max pool gradient"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    const Input source = source_.bound(arguments);
    team.run_ranges(strands_, 1, [&](Range strand) {
      sums_.clear(partials_.in(arguments), strand.begin);
      const Range slabs = share(dense_.samples * volume(slabs_), strands_, strand.begin);
      for (int64_t slab = slabs.begin; slab < slabs.end; ++slab) {
        const Place place(slab, slabs_);
        run_slab(arguments, source, place, sums_.of(partials_.in(arguments), strand.begin, place.sample));
      }
    });
    sums_.merge(partials_.in(arguments), arguments);
  }

  void run_slab(const KernelArguments& arguments, const Input& source, const Place& place, double* sums) const {
    const Range planes = block(dense_.extents[0], slab_[0], place.at[0]);
    const Range rows = block(dense_.extents[1], slab_[1], place.at[1]);
    for (int64_t z = planes.begin; z < planes.end; ++z) {
      start_rows(arguments, dense_.pixel(place.sample, {z, rows.begin, 0}), rows.size() * dense_.extents[2]);
    }
    if (pooled_.pixels() > 0) {
      HWY_DYNAMIC_DISPATCH(scatter_slab)(source, window_, pooled_, input(arguments, 0), dense_, place.sample,
                                         in_source(0, planes), in_source(1, rows), output(arguments));
    }
    for (int64_t z = planes.begin; z < planes.end && sums != nullptr; ++z) {
      for (int64_t y = rows.begin; y < rows.end; ++y) sum_row(arguments, source, place.sample, {z, y, 0}, sums);
    }
  }

  void sum_row(const KernelArguments& arguments, const Input& source, int64_t sample, Point at, double* sums) const {
    const Input::Part& part = source.parts[0];
    const float* dy = output(arguments) + dense_.pixel(sample, at) * source.channels;
    for (int axis = 0; axis < 3; ++axis) at[axis] += dense_.origin[axis] - source.grid.origin[axis];
    const int64_t affine = sample * part.affine_stride;
    add_gradient_sums({.count = dense_.extents[2],
                       .channels = source.channels,
                       .activation = part.activation,
                       .inputs = {dy, source.pixel(part, sample, at), part.scale + affine, part.shift + affine},
                       .sums = sums});
  }

  void start_rows(const KernelArguments& arguments, int64_t pixel, int64_t pixels) const {
    const int64_t first = pixel * source_.channels;
    if (addend_input_ < 0) {
      std::fill_n(output(arguments) + first, pixels * source_.channels, 0.F);
    } else if (input(arguments, addend_input_) != output(arguments)) {
      std::copy_n(input(arguments, addend_input_) + first, pixels * source_.channels, output(arguments) + first);
    }
  }

  Range in_source(int axis, Range range) const {
    const int64_t shift = dense_.origin[axis] - source_.grid.origin[axis];
    return {range.begin + shift, range.end + shift};
  }

  Input source_;
  Window3 window_;
  Grid pooled_;
  Grid dense_;
  int addend_input_;
  Point slab_{1, 1, 1};
  Point slabs_{1, 1, 1};
  int64_t strands_;
  ChannelSums sums_;
  Scratch<double> partials_;
};

}  // namespace

KernelPtr make_max_pool(const KernelRequest& request, const Device& /*device*/) {
  return std::make_shared<MaxPoolKernel>(request, op_of<MaxPool>(request));
}

KernelPtr make_max_pool_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<MaxPoolGradientKernel>(request, device, op_of<MaxPoolGradient>(request));
}

}  // namespace ortrain::cpu
#endif
