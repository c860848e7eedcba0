// Convolutions by oneDNN. A worker stages a box of the operands, padding included, in buffers that fit its cache, so
// one small primitive serves every box of a tensor of any size, and the fused steps cost no pass over memory.
#include <optional>

#include "backends/cpu/channel_sums.h"
#include "backends/cpu/convolution/gradient_shares.h"
#include "backends/cpu/convolution/methods.h"
#include "backends/cpu/convolution/rows.h"
#include "backends/cpu/onednn.h"

namespace ortrain::cpu {
namespace {

// The boxes that cover the side being walked: the strided side, or the dense side for an input gradient.
class Boxes {
 public:
  Boxes(const Window3& window, const Grid& walked, bool walks_dense, int64_t channels, int threads)
      : window_(window), walks_dense_(walks_dense) {
    Point strides;  // How many of them the walked side spans.
    for (int axis = 0; axis < 3; ++axis) {
      const WindowAxis& w = window[axis];
      first_[axis] = walks_dense ? floor_div(w.pad, w.stride) : 0;
      strides[axis] =
          walks_dense ? ceil_div(walked.extents[axis] + w.pad, w.stride) - first_[axis] : walked.extents[axis];
    }
    constexpr int64_t kBoxFloats = 96 * 1024;
    constexpr int64_t kLeastPixels = 64;
    step_ = strides;
    const auto wants_cutting = [&] {
      return (volume(dense()) + volume(strided())) * channels > 2 * kBoxFloats ||
             walked.samples * volume(counts_) < threads;
    };
    while (volume(step_) > kLeastPixels && wants_cutting()) {
      // oneDNN's kernels run along the width, so it is cut last.
      const int axis = step_[2] > 4 * std::max(step_[0], step_[1]) ? 2 : step_[0] >= step_[1] ? 0 : 1;
      if (step_[axis] < window[axis].span()) break;  // Smaller boxes would be mostly halo.
      step_[axis] = ceil_div(step_[axis], 2);
      counts_[axis] = ceil_div(strides[axis], step_[axis]);
    }
    count_ = walked.samples * volume(counts_);
  }

  int64_t count() const { return count_; }
  Place place(int64_t box) const { return {box, counts_}; }

  // The extents of a box's two sides, and their corners.
  Point strided() const {
    return each([&](int axis, const WindowAxis&) { return step_[axis] + halo(axis); });
  }
  Point dense() const {
    return each([&](int axis, const WindowAxis& w) {
      return walks_dense_ ? step_[axis] * w.stride : (step_[axis] - 1) * w.stride + w.span();
    });
  }
  Point strided_corner(const Place& place) const {
    return each([&](int axis, const WindowAxis&) { return start(place, axis) - halo(axis); });
  }
  Point dense_corner(const Place& place) const {
    return each([&](int axis, const WindowAxis& w) { return start(place, axis) * w.stride - w.pad; });
  }

  // What oneDNN takes to describe the window between the two, for the last `rank` axes.
  struct Dimensions {
    Shape strides, dilations, before, after;
  };
  Dimensions geometry(int rank) const {
    Dimensions geometry;
    for (int axis = 3 - rank; axis < 3; ++axis) {
      const WindowAxis& w = window_[axis];
      geometry.strides.push_back(w.stride);
      geometry.dilations.push_back(w.dilation - 1);
      geometry.before.push_back(halo(axis) * w.stride);
      geometry.after.push_back(walks_dense_ ? std::max<int64_t>(0, w.span() - w.stride) : 0);
    }
    return geometry;
  }

 private:
  template <typename Formula>
  Point each(Formula formula) const {
    return {formula(0, window_[0]), formula(1, window_[1]), formula(2, window_[2])};
  }
  // The earlier strided positions whose windows reach into a dense box.
  int64_t halo(int axis) const { return walks_dense_ ? (window_[axis].span() - 1) / window_[axis].stride : 0; }
  int64_t start(const Place& place, int axis) const { return first_[axis] + place.at[axis] * step_[axis]; }

  Window3 window_;
  bool walks_dense_;
  Point first_;
  Point step_;
  Point counts_{1, 1, 1};
  int64_t count_;
};

// oneDNN's view of a box's operands, with `rank` spatial axes.
struct Layouts {
  Layouts(const Boxes& boxes, const Window3& window, int rank, int64_t groups, int64_t dense_channels,
          int64_t strided_channels)
      : dense(channels_last({1}, dense_channels, boxes.dense(), rank)),
        strided(channels_last({1}, strided_channels, boxes.strided(), rank)),
        weight(channels_last(groups == 1 ? Shape{strided_channels} : Shape{groups, strided_channels / groups},
                             dense_channels / groups, sizes_of(window), rank)) {}

  static Layout channels_last(Shape extents, int64_t channels, const Point& spatial, int rank) {
    const auto outer = std::ssize(extents);
    extents.insert(extents.end(), spatial.end() - rank, spatial.end());
    extents.push_back(channels);
    Shape strides = packed_strides(extents);
    for (Shape* list : {&extents, &strides}) std::rotate(list->begin() + outer, list->end() - 1, list->end());
    return float_layout(extents, strides);
  }

  Layout dense;
  Layout strided;
  Layout weight;
};

dnnl::convolution_forward::primitive_desc describe_forward(const Layouts& layouts, const Boxes::Dimensions& geometry,
                                                           dnnl::prop_kind purpose, const dnnl::engine& engine,
                                                           const dnnl::primitive_attr& attributes) {
  return {engine,
          purpose,
          dnnl::algorithm::convolution_direct,
          layouts.dense,
          any_layout(layouts.weight.get_dims()),
          layouts.strided,
          geometry.strides,
          geometry.dilations,
          geometry.before,
          geometry.after,
          attributes};
}

// Describes one of the two gradients, whose descriptors take the same arguments.
template <typename Gradient>
Primitive::Describe describe_gradient(const Layouts& layouts, const Boxes::Dimensions& geometry) {
  return [=](const dnnl::engine& engine, const dnnl::primitive_attr& attributes) {
    return typename Gradient::primitive_desc(
        engine, dnnl::algorithm::convolution_direct, layouts.dense, any_layout(layouts.weight.get_dims()),
        layouts.strided, geometry.strides, geometry.dilations, geometry.before, geometry.after,
        describe_forward(layouts, geometry, dnnl::prop_kind::forward_training, engine, attributes), attributes);
  };
}

// Calls visit(row, index of its first pixel in the box).
template <typename Visit>
void for_each_row(int64_t sample, const Point& corner, const Point& extents, Visit visit) {
  for (int64_t z = 0; z < extents[0]; ++z) {
    for (int64_t y = 0; y < extents[1]; ++y) {
      visit(Row{sample, {corner[0] + z, corner[1] + y, corner[2]}, extents[2]}, (z * extents[1] + y) * extents[2]);
    }
  }
}

void read_box(const Input& input, int64_t sample, const Point& corner, const Point& extents, float* buffer) {
  for_each_row(sample, corner, extents, [&](const Row& row, int64_t pixel) {
    read_row(input, row, {0, input.channels}, buffer + pixel * input.channels, input.channels);
  });
}

class LibraryConvolution final : public CpuKernel {
 public:
  LibraryConvolution(const KernelRequest& request, const Device& device, const Convolution& op)
      : problem_(request, op),
        boxes_(problem_.window, problem_.result.grid, !problem_.forward,
               std::max(problem_.source.channels, problem_.result.channels), device.threads) {
    const int rank = std::ssize(op.window);
    const int64_t in = problem_.source.channels;
    const int64_t out = problem_.result.channels;
    const bool forward = problem_.forward;
    const Layouts layouts(boxes_, problem_.window, rank, op.groups, forward ? in : out, forward ? out : in);
    if (forward) {
      convolve_.emplace([&](const dnnl::engine& engine, const dnnl::primitive_attr& attributes) {
        return describe_forward(layouts, boxes_.geometry(rank), dnnl::prop_kind::forward_inference, engine, attributes);
      });
    } else {
      convolve_.emplace(describe_gradient<dnnl::convolution_backward_data>(layouts, boxes_.geometry(rank)));
    }
    const Layout packed = convolve_->layout(DNNL_ARG_WEIGHTS);
    pack_.emplace(layouts.weight, packed);
    weight_ = reserve<std::byte>(packed.get_size(), 1, problem_.keeps_weight);

    const int64_t source_bytes = (forward ? layouts.dense : layouts.strided).get_size();
    const int64_t result_bytes = (forward ? layouts.strided : layouts.dense).get_size();
    const int64_t scratch_bytes = std::max(convolve_->scratch_bytes(), pack_->scratch_bytes());
    workers_ = affordable_workers(request, device, source_bytes + result_bytes + scratch_bytes);
    source_ = reserve<float>(source_bytes / sizeof(float), workers_);
    result_ = reserve<float>(result_bytes / sizeof(float), workers_);
    scratch_ = reserve<std::byte>(scratch_bytes, workers_);
    strands_ = strands_for(boxes_.count(), workers_);
    if (problem_.takes_statistics) sums_ = ChannelSums(request.outputs.back(), strands_);
    partials_ = reserve<double>(sums_.size());
  }

  std::string name() const override { return "oneDNN " + convolve_->method(); }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    if (weight_.needs_filling(arguments)) {
      pack_->run({{DNNL_ARG_FROM, input(arguments, problem_.weight_input)}, {DNNL_ARG_TO, weight_.in(arguments)}},
                 scratch_.in(arguments));
    }
    const Input source = problem_.source.bound(arguments);
    const Result result = problem_.result.bound(arguments);
    team.run(strands_, workers_, [&](int64_t strand, int worker) {
      sums_.clear(partials_.in(arguments), strand);
      const Range boxes = share(boxes_.count(), strands_, strand);
      for (int64_t box = boxes.begin; box < boxes.end; ++box) {
        const Place place = boxes_.place(box);
        run_box(arguments, source, result, place, worker, sums_.of(partials_.in(arguments), strand, place.sample));
      }
    });
    sums_.merge(partials_.in(arguments), arguments);
  }

  void run_box(const KernelArguments& arguments, const Input& source, const Result& result, const Place& place,
               int worker, double* sums) const {
    std::pair from{boxes_.dense_corner(place), boxes_.dense()};
    std::pair to{boxes_.strided_corner(place), boxes_.strided()};
    if (!problem_.forward) std::swap(from, to);
    float* staged = source_.in(arguments, worker);
    float* computed = result_.in(arguments, worker);
    read_box(source, place.sample, from.first, from.second, staged);
    convolve_->run({{problem_.forward ? DNNL_ARG_SRC : DNNL_ARG_DIFF_DST, staged},
                    {DNNL_ARG_WEIGHTS, weight_.in(arguments)},
                    {problem_.forward ? DNNL_ARG_DST : DNNL_ARG_DIFF_SRC, computed}},
                   scratch_.in(arguments, worker));
    for_each_row(place.sample, to.first, to.second, [&](const Row& row, int64_t pixel) {
      write_row(result, row, {0, result.channels}, computed + pixel * result.channels, result.channels, sums);
    });
  }

  ConvolutionProblem problem_;
  Boxes boxes_;
  std::optional<Primitive> convolve_;
  std::optional<Primitive> pack_;
  int workers_;
  int64_t strands_;
  ChannelSums sums_;
  Scratch<std::byte> weight_;
  Scratch<float> source_;
  Scratch<float> result_;
  Scratch<std::byte> scratch_;
  Scratch<double> partials_;
};

// Each strand adds up its boxes' gradients in oneDNN's layout.
class LibraryWeightGradient final : public CpuKernel {
 public:
  LibraryWeightGradient(const KernelRequest& request, const Device& device, const ConvolutionWeightGradient& op)
      : problem_(request, op),
        boxes_(problem_.window, problem_.strided.grid, false,
               std::max(problem_.dense.channels, problem_.strided.channels), device.threads) {
    const int rank = std::ssize(op.window);
    const Layouts layouts(boxes_, problem_.window, rank, op.groups, problem_.dense.channels, problem_.strided.channels);
    correlate_.emplace(describe_gradient<dnnl::convolution_backward_weights>(layouts, boxes_.geometry(rank)));
    const Layout packed = correlate_->layout(DNNL_ARG_DIFF_WEIGHTS);
    unpack_.emplace(packed, layouts.weight);
    packed_size_ = packed.get_size() / sizeof(float);

    const int64_t scratch_bytes = std::max(correlate_->scratch_bytes(), unpack_->scratch_bytes());
    const int64_t bytes = layouts.dense.get_size() + layouts.strided.get_size() + 2 * packed.get_size() + scratch_bytes;
    strands_ = std::min<int64_t>(boxes_.count(), affordable_workers(request, device, bytes));
    dense_ = reserve<float>(layouts.dense.get_size() / sizeof(float), strands_);
    strided_ = reserve<float>(layouts.strided.get_size() / sizeof(float), strands_);
    latest_ = reserve<float>(packed_size_, strands_);
    totals_ = reserve<float>(packed_size_, strands_);
    scratch_ = reserve<std::byte>(scratch_bytes, strands_);
  }

  std::string name() const override { return "oneDNN " + correlate_->method(); }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    team.run_ranges(strands_, 1, [&](Range strand) { run_strand(arguments, strand.begin); });
    for (int64_t strand = 1; strand < strands_; ++strand) {
      add_floats(totals_.in(arguments, strand), packed_size_, totals_.in(arguments));
    }
    unpack_->run({{DNNL_ARG_FROM, totals_.in(arguments)}, {DNNL_ARG_TO, output(arguments)}}, scratch_.in(arguments));
  }

  void run_strand(const KernelArguments& arguments, int64_t strand) const {
    const Input dense = problem_.dense.bound(arguments);
    const Input strided = problem_.strided.bound(arguments);
    const Range boxes = share(boxes_.count(), strands_, strand);
    for (int64_t box = boxes.begin; box < boxes.end; ++box) {
      const Place place = boxes_.place(box);
      read_box(dense, place.sample, boxes_.dense_corner(place), boxes_.dense(), dense_.in(arguments, strand));
      read_box(strided, place.sample, boxes_.strided_corner(place), boxes_.strided(), strided_.in(arguments, strand));
      float* gradient = (box == boxes.begin ? totals_ : latest_).in(arguments, strand);
      correlate_->run({{DNNL_ARG_SRC, dense_.in(arguments, strand)},
                       {DNNL_ARG_DIFF_DST, strided_.in(arguments, strand)},
                       {DNNL_ARG_DIFF_WEIGHTS, gradient}},
                      scratch_.in(arguments, strand));
      if (box != boxes.begin) add_floats(gradient, packed_size_, totals_.in(arguments, strand));
    }
  }

  WeightGradientProblem problem_;
  Boxes boxes_;
  std::optional<Primitive> correlate_;
  std::optional<Primitive> unpack_;
  int64_t packed_size_;
  int64_t strands_;
  Scratch<float> dense_;
  Scratch<float> strided_;
  Scratch<float> latest_;
  Scratch<float> totals_;
  Scratch<std::byte> scratch_;
};

}  // namespace

KernelPtr make_library_convolution(const KernelRequest& request, const Device& device) {
  return std::make_shared<LibraryConvolution>(request, device, op_of<Convolution>(request));
}

KernelPtr make_library_weight_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<LibraryWeightGradient>(request, device, op_of<ConvolutionWeightGradient>(request));
}

}  // namespace ortrain::cpu
