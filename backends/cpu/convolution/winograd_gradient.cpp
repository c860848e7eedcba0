// The weight's gradient by Winograd's method: products whose depth runs over a block of tiles.
#include "backends/cpu/convolution/gradient_shares.h"
#include "backends/cpu/convolution/methods.h"
#include "backends/cpu/convolution/winograd_tiles.h"

namespace ortrain::cpu {
namespace {

class WinogradWeightGradient final : public CpuKernel {
 public:
  WinogradWeightGradient(const KernelRequest& request, const Device& device)
      : problem_(request, op_of<ConvolutionWeightGradient>(request)),
        tiles_(problem_.strided.grid),
        slices_(slices_of(problem_.window[0].size, problem_.dense.channels)) {
    const int64_t filters = problem_.strided.channels;
    const int64_t width = slices_[0].channels.size();
    const int64_t height = std::min(kPanel, filters);
    piece_size_ = Spectrum::size_for(height, width);
    const int64_t all_sums = piece_size_ * ceil_div(filters, kPanel) * std::ssize(slices_);
    cached_ = all_sums * sizeof(float) <= kCacheBytes;
    holds_all_sums_ = all_sums * sizeof(float) <= 4 * kCacheBytes && tiles_.count() > 2 * kPanel;
    block_ = std::min(tiles_.count(), cached_ ? kPanel / 2 : holds_all_sums_ ? kPanel : 2 * kPanel);
    input_size_ = Spectrum::size_for(block_, width);

    const int64_t sums = holds_all_sums_ ? all_sums : piece_size_;
    const int64_t floats =
        input_size_ * std::ssize(slices_) + Spectrum::size_for(block_, height) + sums + Tiles::kStageFloats;
    shares_ = GradientShares(device.threads, tiles_.count(), filters, floats * sizeof(float),
                             problem_.weight_size * sizeof(float), request.workspace_limit);
    inputs_ = reserve<float>(input_size_ * std::ssize(slices_), shares_.tasks());
    gradients_ = reserve<float>(Spectrum::size_for(block_, height), shares_.tasks());
    sums_ = reserve<float>(sums, shares_.tasks());
    stage_ = reserve<float>(Tiles::kStageFloats, shares_.tasks());
    partials_ = reserve<float>(problem_.weight_size, shares_.strands - 1);
  }

  std::string name() const override { return "winograd 4x4"; }

 private:
  struct Task {
    const KernelArguments& arguments;
    int64_t number;
    Input dense;
    Input strided;
    Range tiles;
    Range filters;
    float* gradient;
  };

  void run(const KernelArguments& arguments, Team& team) const override {
    team.run(shares_.tasks(), shares_.tasks(), [&](int64_t number, int /*worker*/) {
      const int64_t strand = shares_.strand_of(number);
      const Task task{arguments,
                      number,
                      problem_.dense.bound(arguments),
                      problem_.strided.bound(arguments),
                      shares_.items_of(number),
                      shares_.filters_of(number),
                      strand == 0 ? output(arguments) : partials_.in(arguments, strand - 1)};
      for (int64_t first = task.tiles.begin; first < task.tiles.end; first += block_) {
        run_block(task, intersect(task.tiles, {first, first + block_}));
      }
    });
    team.run_ranges(shares_.strands > 1 ? problem_.weight_size : 0, kGrain, [&](Range part) {
      for (int64_t strand = 1; strand < shares_.strands; ++strand) {
        add_floats(partials_.in(arguments, strand - 1) + part.begin, part.size(), output(arguments) + part.begin);
      }
    });
  }

  Spectrum inputs(const Task& task, int64_t slice) const {
    return {inputs_.in(task.arguments, task.number) + slice * input_size_, block_, slices_[slice].channels.size()};
  }

  void run_block(const Task& task, Range tiles) const {
    float* stage = stage_.in(task.arguments, task.number);
    for (int64_t slice = 0; slice < std::ssize(slices_); ++slice) {
      tiles_.read(Transform::input, task.dense, patch_shift(problem_.window, slices_[slice].depth_tap), tiles,
                  slices_[slice].channels, stage, inputs(task, slice));
    }
    Lookahead pixels = cached_ ? pixels_after(task, tiles) : Lookahead();
    const bool first = tiles.begin == task.tiles.begin;
    float* piece = sums_.in(task.arguments, task.number);
    for (int64_t start = task.filters.begin; start < task.filters.end; start += kPanel) {
      const Range filters = intersect(task.filters, {start, start + kPanel});
      const Spectrum gradients(gradients_.in(task.arguments, task.number), block_, filters.size());
      tiles_.read(Transform::result_gradient, task.strided, {}, tiles, filters, stage, gradients);
      for (int64_t slice = 0; slice < std::ssize(slices_); ++slice, piece += holds_all_sums_ ? piece_size_ : 0) {
        const Spectrum sums(piece, filters.size(), slices_[slice].channels.size());
        const Product all{.rows = filters.size(),
                          .columns = sums.columns,
                          .depth = tiles.size(),
                          .a = gradients.matrices(),
                          .b = inputs(task, slice).matrices(),
                          .c = sums.matrices<float>(),
                          .accumulate = holds_all_sums_ && !first,
                          .transpose_a = true,
                          .batch = kPositions};
        if (cached_) {
          multiply(all, pixels);
        } else {
          multiply_from_afar(all);
        }
        if (!holds_all_sums_ || tiles.end == task.tiles.end)
          deliver(task, sums, filters, slices_[slice], !holds_all_sums_ && !first);
      }
    }
  }

  Lookahead pixels_after(const Task& task, Range tiles) const {
    const int64_t depth_taps = problem_.window[0].size;
    const Range next = intersect(task.tiles, {tiles.end, tiles.end + block_});
    Lookahead pixels;
    tiles_.look_ahead(task.strided, {}, kTile, next, pixels);
    tiles_.look_ahead(task.dense, patch_shift(problem_.window, depth_taps - 1), kPatch, next, pixels);
    pixels.pace(kPositions * tiles.size() * depth_taps * padded(task.dense.channels) * task.filters.size());
    return pixels;
  }

  static void multiply_from_afar(const Product& all) {
    for (int64_t position = 0; position < kPositions; ++position) {
      const Product matrix = all.member(position);
      const Product next_matrix = all.member((position + 1) % kPositions);
      for (int64_t first = 0; first < all.depth; first += kPanel) {
        const Product next =
            first + kPanel < all.depth ? matrix.panel_of_depth(first + kPanel) : next_matrix.panel_of_depth(0);
        multiply_before(matrix.panel_of_depth(first),
                        {next.memory_of_a(), next.memory_of_b(),
                         first == 0 ? next_matrix.memory_of_c() : std::span<const float>()});
      }
    }
  }

  void deliver(const Task& task, const Spectrum& sums, Range filters, const Slice& slice, bool accumulate) const {
    const int64_t channels = task.dense.channels;
    const int64_t filter_stride = problem_.window[0].size * kTaps * channels;
    float* corner =
        task.gradient + filters.begin * filter_stride + slice.depth_tap * kTaps * channels + slice.channels.begin;
    to_filter_gradients(sums, accumulate, {corner, filters.size(), filter_stride, 3 * channels, channels});
  }

  WeightGradientProblem problem_;
  Tiles tiles_;
  std::vector<Slice> slices_;
  int64_t piece_size_;   // Of the sums for one panel of filters and one slice.
  bool cached_;          // Whether all the pieces fit the core's cache.
  bool holds_all_sums_;  // Otherwise there is room for one piece, which is transformed back after every block.
  int64_t block_;
  int64_t input_size_;
  GradientShares shares_;
  Scratch<float> inputs_;
  Scratch<float> gradients_;
  Scratch<float> sums_;
  Scratch<float> stage_;
  Scratch<float> partials_;
};

}  // namespace

KernelPtr make_winograd_weight_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<WinogradWeightGradient>(request, device);
}

}  // namespace ortrain::cpu
