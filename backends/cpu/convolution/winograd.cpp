// Convolutions and input gradients by Winograd's method. A task takes a block of tiles all the way from the sources to
// the result, so that for most layers the spectra never leave the core's cache.
#include "backends/cpu/channel_sums.h"
#include "backends/cpu/convolution/methods.h"
#include "backends/cpu/convolution/weights.h"
#include "backends/cpu/convolution/winograd_tiles.h"

namespace ortrain::cpu {
namespace {

// Where the transformed filters, which are four times the weight's size, come from.
enum class Filters {
  cached,    // Made once, and small enough to stay in each core's cache.
  streamed,  // Made once, and read from afar for each block of tiles.
  remade,    // Made anew for each block, a piece at a time: for few tiles, or little memory.
};

// Filters are transformed this many rows at a time.
constexpr int64_t kFilterRows = 16;

class WinogradConvolution final : public CpuKernel {
 public:
  WinogradConvolution(const KernelRequest& request, const Device& device)
      : problem_(request, op_of<Convolution>(request)),
        tiles_(problem_.result.grid),
        slices_(slices_of(problem_.window[0].size, problem_.source.channels)),
        panels_(ceil_div(problem_.result.channels, kPanel)),
        piece_size_(Spectrum::size_for(slices_[0].channels.size(), columns_of(0).size())) {
    const int64_t all_filters = piece_size_ * panels_ * std::ssize(slices_);
    supply_ = choose_supply(all_filters * sizeof(float), request.workspace_limit);
    if (supply_ != Filters::remade) filters_ = reserve<float>(all_filters, 1, problem_.keeps_weight);
    share_out(request, device, all_filters * sizeof(float));

    if (supply_ == Filters::remade) filters_ = reserve<float>(piece_size_, workers_);
    inputs_ = reserve<float>(input_size(block_) * std::ssize(slices_), workers_);
    results_ = reserve<float>(result_size(block_), workers_);
    stage_ = reserve<float>(kStageFloats, workers_);
    if (problem_.takes_statistics) sums_ = ChannelSums(request.outputs.back(), strands_);
    partials_ = reserve<double>(sums_.size());
  }

  std::string name() const override { return "winograd 4x4"; }

 private:
  struct Task {
    const KernelArguments& arguments;
    const Input& source;
    const Result& result;
    int worker;
    int64_t strand = 0;
  };

  static constexpr int64_t kStageFloats = std::max(Tiles::kStageFloats, kFilterRows * kTaps * kPanel);

  Range columns_of(int64_t panel) const { return block(problem_.result.channels, kPanel, panel); }
  int64_t input_size(int64_t tiles) const { return Spectrum::size_for(tiles, slices_[0].channels.size()); }
  int64_t result_size(int64_t tiles) const { return Spectrum::size_for(tiles, columns_of(0).size()); }

  Filters choose_supply(int64_t bytes, int64_t limit) const {
    if (bytes <= kCacheBytes) return Filters::cached;
    const bool pays = problem_.keeps_weight || tiles_.count() > 128;
    return pays && bytes <= limit / 2 ? Filters::streamed : Filters::remade;
  }

  void share_out(const KernelRequest& request, const Device& device, int64_t filter_bytes) {
    const auto bytes_for = [&](int64_t tiles) -> int64_t {
      const int64_t filters = supply_ == Filters::remade ? piece_size_ : 0;
      return (input_size(tiles) * std::ssize(slices_) + result_size(tiles) + filters + kStageFloats) * sizeof(float);
    };
    // Cached filters must leave room for the block; the others need a long one to pay for their way.
    int64_t wanted = supply_ == Filters::remade ? 192 : 48;
    if (supply_ == Filters::cached) wanted = filter_bytes > kCacheBytes / 3 ? kRowMultiple : 2 * kRowMultiple;
    while (wanted > 48 && affordable_workers(request, device, bytes_for(wanted)) < device.threads) wanted /= 2;

    blocks_ = std::max<int64_t>(1, (tiles_.count() + wanted / 2) / wanted);
    workers_ = affordable_workers(request, device, bytes_for(round_up(ceil_div(tiles_.count(), blocks_), 4)));
    if (blocks_ > workers_) blocks_ = round_up(blocks_, workers_);
    block_ = supply_ == Filters::cached ? wanted : round_up(ceil_div(tiles_.count(), blocks_), 4);
    blocks_ = ceil_div(tiles_.count(), block_);
    splits_ = std::min(panels_, ceil_div(workers_, blocks_));
    workers_ = std::min<int64_t>(workers_, blocks_ * splits_);
    strands_ = strands_for(blocks_ * splits_, workers_);
  }

  void run(const KernelArguments& arguments, Team& team) const override {
    const Input source = problem_.source.bound(arguments);
    const Result result = problem_.result.bound(arguments);
    const int64_t slices = std::ssize(slices_);
    if (supply_ != Filters::remade && filters_.needs_filling(arguments)) {
      team.run(panels_ * slices, workers_, [&](int64_t piece, int worker) {
        transform_filters({arguments, source, result, worker}, piece / slices, piece % slices);
      });
    }
    team.run(strands_, workers_, [&](int64_t strand, int worker) {
      sums_.clear(partials_.in(arguments), strand);
      const Range tasks = share(blocks_ * splits_, strands_, strand);
      for (int64_t task = tasks.begin; task < tasks.end; ++task) {
        run_block({arguments, source, result, worker, strand}, task / splits_, share(panels_, splits_, task % splits_));
      }
    });
    sums_.merge(partials_.in(arguments), arguments);
  }

  Spectrum filters(const Task& task, int64_t panel, int64_t slice) const {
    float* data = supply_ == Filters::remade
                      ? filters_.in(task.arguments, task.worker)
                      : filters_.in(task.arguments) + (panel * std::ssize(slices_) + slice) * piece_size_;
    return {data, slices_[slice].channels.size(), columns_of(panel).size()};
  }
  Spectrum inputs(const Task& task, int64_t slice) const {
    return {inputs_.in(task.arguments, task.worker) + slice * input_size(block_), block_,
            slices_[slice].channels.size()};
  }
  Spectrum results(const Task& task, int64_t panel) const {
    return {results_.in(task.arguments, task.worker), block_, columns_of(panel).size()};
  }

  // An input gradient is a convolution with the filter turned round.
  Point shift_of(int64_t depth_tap) const {
    const Point shift = patch_shift(problem_.window, depth_tap);
    return problem_.forward ? shift : Point{-shift[0], -shift[1] - 2, -shift[2] - 2};
  }

  void transform_filters(const Task& task, int64_t panel, int64_t slice) const {
    const Weights weights(problem_, task.arguments);
    const Spectrum spectrum = filters(task, panel, slice);
    const auto [depth_tap, channels] = slices_[slice];
    float* stage = stage_.in(task.arguments, task.worker);
    const int64_t stride = spectrum.row_stride;
    for (int64_t first = channels.begin; first < channels.end; first += kFilterRows) {
      const Range rows = intersect(channels, {first, first + kFilterRows});
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        copy_weights(weights, depth_tap * kTaps + (problem_.forward ? tap : kTaps - 1 - tap), rows, columns_of(panel),
                     stage + tap * stride, kTaps * stride);
      }
      to_spectrum(Transform::filter, {stage, rows.size(), kTaps * stride, 3 * stride, stride}, {},
                  spectrum.from_row(first - channels.begin));
    }
  }

  void run_block(const Task& task, int64_t index, Range panels) const {
    const Range tiles = block(tiles_.count(), block_, index);
    float* stage = stage_.in(task.arguments, task.worker);
    for (int64_t slice = 0; slice < std::ssize(slices_); ++slice) {
      tiles_.read(Transform::input, task.source, shift_of(slices_[slice].depth_tap), tiles, slices_[slice].channels,
                  stage, inputs(task, slice));
    }
    Lookahead pixels = supply_ == Filters::cached ? pixels_ahead(task, index) : Lookahead();
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      if (supply_ == Filters::cached) {
        for (int64_t slice = 0; slice < std::ssize(slices_); ++slice)
          multiply(product(task, tiles, panel, slice), pixels);
      } else if (supply_ == Filters::streamed) {
        multiply_streamed(task, tiles, panel);
      } else {
        multiply_remade(task, tiles, panel);
      }
      tiles_.write(results(task, panel), tiles, columns_of(panel), stage, task.result,
                   [&](int64_t sample) { return sums_.of(partials_.in(task.arguments), task.strand, sample); });
    }
  }

  // This block's results and the next one's sources.
  Lookahead pixels_ahead(const Task& task, int64_t index) const {
    const int64_t depth_taps = problem_.window[0].size;
    Lookahead pixels;
    tiles_.look_ahead(task.result, block(tiles_.count(), block_, index), pixels);
    tiles_.look_ahead(task.source, shift_of(problem_.forward ? depth_taps - 1 : 0), kPatch,
                      block(tiles_.count(), block_, index + 1), pixels);
    pixels.pace(kPositions * block_ * depth_taps * task.source.channels * padded(task.result.channels));
    return pixels;
  }

  Product product(const Task& task, Range tiles, int64_t panel, int64_t slice) const {
    const Spectrum a = inputs(task, slice);
    const Spectrum c = results(task, panel);
    return {.rows = tiles.size(),
            .columns = c.columns,
            .depth = a.columns,
            .a = a.matrices(),
            .b = filters(task, panel, slice).matrices(),
            .c = c.matrices<float>(),
            .accumulate = slice > 0,
            .batch = kPositions};
  }

  // Position by position, so that the sums stay near while the slices go by.
  void multiply_streamed(const Task& task, Range tiles, int64_t panel) const {
    Product now = product(task, tiles, panel, 0).member(0);
    for (int64_t position = 0; position < kPositions; ++position) {
      for (int64_t slice = 1; slice <= std::ssize(slices_); ++slice) {
        const Product next = slice < std::ssize(slices_)
                                 ? product(task, tiles, panel, slice).member(position)
                                 : product(task, tiles, panel, 0).member((position + 1) % kPositions);
        multiply_before(now, {next.memory_of_b(), next.memory_of_a()});
        now = next;
      }
    }
  }

  void multiply_remade(const Task& task, Range tiles, int64_t panel) const {
    for (int64_t slice = 0; slice < std::ssize(slices_); ++slice) {
      transform_filters(task, panel, slice);
      const Product all = product(task, tiles, panel, slice);
      for (int64_t position = 0; position < kPositions; ++position) {
        const Product next = all.member((position + 1) % kPositions);
        multiply_before(all.member(position), {next.memory_of_a(), next.memory_of_c()});
      }
    }
  }

  ConvolutionProblem problem_;
  Tiles tiles_;
  std::vector<Slice> slices_;
  int64_t panels_;      // Of the result's channels.
  int64_t piece_size_;  // Of the transformed filters for one panel and one slice.
  Filters supply_;
  int64_t block_ = 0;
  int64_t blocks_ = 0;
  int64_t splits_ = 0;  // How many tasks share a block's panels.
  int64_t strands_ = 0;
  int workers_ = 0;
  ChannelSums sums_;
  Scratch<float> filters_;
  Scratch<float> inputs_;
  Scratch<float> results_;
  Scratch<float> stage_;
  Scratch<double> partials_;
};

}  // namespace

KernelPtr make_winograd_convolution(const KernelRequest& request, const Device& device) {
  return std::make_shared<WinogradConvolution>(request, device);
}

}  // namespace ortrain::cpu
