// Direct convolutions as products of matrices, a block of pixels at a time. Each pixel's patch is gathered into a row
// in the cache, which costs next to nothing where windows do not overlap or there are few channels.
#include <numeric>

#include "backends/cpu/channel_sums.h"
#include "backends/cpu/convolution/gradient_shares.h"
#include "backends/cpu/convolution/lattice.h"
#include "backends/cpu/convolution/methods.h"
#include "backends/cpu/convolution/weights.h"

namespace ortrain::cpu {
namespace {

constexpr int64_t kBlock = 8 * kRowMultiple;

class PatchConvolution final : public CpuKernel {
 public:
  PatchConvolution(const KernelRequest& request, const Device& device)
      : problem_(request, op_of<Convolution>(request)),
        phases_(problem_.forward ? std::vector{forward_phase(problem_.window, problem_.source.channels)}
                                 : backward_phases(problem_.window)),
        lattice_(problem_.result.grid, phases_[0].result),
        panels_(ceil_div(problem_.result.channels, kPanel)),
        panel_stride_(padded(std::min(kPanel, problem_.result.channels))) {
    int64_t depth = 0;
    for (const Phase& phase : phases_) depth = std::max(depth, depth_of(phase));
    patch_stride_ = patch_stride_for(depth, phases_[0].sources);
    matrix_size_ = depth * panel_stride_;
    // Where the weight outweighs the pixels, or memory is short, each task packs the pieces that it needs.
    const int64_t all_matrices = matrix_size_ * panels_ * std::ssize(phases_);
    const int64_t bytes = all_matrices * sizeof(float);
    repacks_ = bytes > kCacheBytes &&
               (bytes > request.workspace_limit / 2 || (lattice_.count() <= 2 * kBlock && !problem_.keeps_weight));
    if (!repacks_) matrices_ = reserve<float>(all_matrices, 1, problem_.keeps_weight);
    const int64_t affordable = std::max(request.workspace_limit / 2, kCacheBytes) / (patch_stride_ * sizeof(float));
    const int64_t most = std::clamp<int64_t>(affordable, 1, repacks_ ? 2 * kBlock : kBlock);
    block_ = std::min(most, round_up(ceil_div(lattice_.count(), panels_ > 1 ? 1 : device.threads), kRowMultiple));
    blocks_ = ceil_div(lattice_.count(), block_);
    workers_ = affordable_workers(request, device,
                                  (block_ * (patch_stride_ + panel_stride_) + kPanel * kPanel) * sizeof(float));
    splits_ = std::min(panels_, blocks_ < 4 * workers_ ? workers_ / std::gcd<int64_t>(workers_, blocks_) : 1);
    if (repacks_) matrices_ = reserve<float>(kPanel * panel_stride_, workers_);
    patches_ = reserve<float>(block_ * patch_stride_, workers_);
    results_ = reserve<float>(block_ * panel_stride_, workers_);
    strands_ = strands_for(blocks_ * splits_, workers_);
    if (problem_.takes_statistics) sums_ = ChannelSums(request.outputs.back(), strands_);
    partials_ = reserve<double>(sums_.size());
  }

  std::string name() const override { return "patches"; }

 private:
  struct Task {
    const KernelArguments& arguments;
    const Input& source;
    const Result& result;
    int64_t strand;
    int worker;
  };

  int64_t depth_of(const Phase& phase) const { return std::ssize(phase.taps) * problem_.source.channels; }
  Range columns_of(int64_t panel) const { return block(problem_.result.channels, kPanel, panel); }

  void run(const KernelArguments& arguments, Team& team) const override {
    if (!repacks_ && matrices_.needs_filling(arguments)) {
      team.run(std::ssize(phases_) * panels_, workers_, [&](int64_t matrix, int /*worker*/) {
        const Phase& phase = phases_[matrix / panels_];
        pack(arguments, phase, {0, depth_of(phase)}, matrix % panels_, matrices_.in(arguments) + matrix * matrix_size_);
      });
    }
    const Input source = problem_.source.bound(arguments);
    const Result result = problem_.result.bound(arguments);
    team.run(strands_, workers_,
             [&](int64_t strand, int worker) { run_strand({arguments, source, result, strand, worker}); });
    sums_.merge(partials_.in(arguments), arguments);
  }

  void run_strand(const Task& task) const {
    sums_.clear(partials_.in(task.arguments), task.strand);
    const Range units = share(blocks_ * splits_, strands_, task.strand);
    PointBlock points;
    PointBlock next;
    next.assign(lattice_, block(lattice_.count(), block_, units.begin / splits_));
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      std::swap(points, next);
      next.assign(lattice_, block(lattice_.count(), block_, (unit + 1) / splits_));
      Lookahead lookahead = pixels_of(next, task.source, task.result);
      run_block(task, points, share(panels_, splits_, unit % splits_), lookahead);
    }
  }

  // Some rows of a phase's matrix, which has one for each tap and source channel.
  void pack(const KernelArguments& arguments, const Phase& phase, Range rows, int64_t panel, float* buffer) const {
    const int64_t channels = problem_.source.channels;
    for (int64_t tap = rows.begin / channels; tap * channels < rows.end; ++tap) {
      const Range part = intersect({rows.begin - tap * channels, rows.end - tap * channels}, {0, channels});
      copy_weights({problem_, arguments}, phase.taps[tap], part, columns_of(panel), buffer, panel_stride_);
      buffer += part.size() * panel_stride_;
    }
  }

  Lookahead pixels_of(const PointBlock& points, const Input& source, const Result& result) const {
    Lookahead lookahead;
    for (const Phase& phase : phases_) {
      if (phase.result.offset[2] != phases_[0].result.offset[2]) continue;
      points.for_each_row(phase.result, [&](const Row& row, int64_t /*first*/) { look_ahead(result, row, lookahead); });
    }
    points.look_ahead(source, phases_[0].sources, lookahead);
    lookahead.pace(block_ * volume(sizes_of(problem_.window)) * source.channels * panels_ * panel_stride_);
    return lookahead;
  }

  void run_block(const Task& task, const PointBlock& points, Range panels, Lookahead& lookahead) const {
    for (int64_t number = 0; number < std::ssize(phases_); ++number) {
      const Phase& phase = phases_[number];
      if (number == 0 || phase.sources != phases_[number - 1].sources) {
        points.gather(task.source, phase.sources, patches_.in(task.arguments, task.worker), patch_stride_);
      }
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        multiply_panel(task, points.size(), number, panel, lookahead);
        points.for_each_row(phase.result, [&](const Row& row, int64_t first) {
          write_row(task.result, row, columns_of(panel),
                    results_.in(task.arguments, task.worker) + first * panel_stride_, panel_stride_,
                    sums_.of(partials_.in(task.arguments), task.strand, row.sample));
        });
      }
    }
  }

  void multiply_panel(const Task& task, int64_t points, int64_t phase, int64_t panel, Lookahead& lookahead) const {
    float* matrix = repacks_ ? matrices_.in(task.arguments, task.worker)
                             : matrices_.in(task.arguments) + (phase * panels_ + panel) * matrix_size_;
    const Product all{.rows = points,
                      .columns = columns_of(panel).size(),
                      .depth = depth_of(phases_[phase]),
                      .a = {patches_.in(task.arguments, task.worker), patch_stride_},
                      .b = {matrix, panel_stride_},
                      .c = {results_.in(task.arguments, task.worker), panel_stride_}};
    // A phase with no taps still takes one step, to clear the sums.
    for (int64_t first = 0; first == 0 || first < all.depth; first += kPanel) {
      Product part = all.panel_of_depth(first);
      if (repacks_) {
        pack(task.arguments, phases_[phase], {first, first + part.depth}, panel, matrix);
        part.b.data = matrix;
      }
      multiply(part, lookahead);
    }
  }

  ConvolutionProblem problem_;
  std::vector<Phase> phases_;
  Lattice lattice_;
  int64_t panels_;
  int64_t panel_stride_;
  int64_t patch_stride_;
  int64_t matrix_size_;
  int64_t block_;
  int64_t blocks_;
  int64_t splits_;  // How many tasks share a block's panels.
  bool repacks_;
  int workers_;
  int64_t strands_;
  ChannelSums sums_;
  Scratch<float> matrices_;  // For each phase and panel, or if it repacks, a piece for each worker.
  Scratch<float> patches_;
  Scratch<float> results_;
  Scratch<double> partials_;
};

// The gradient is the strided side's pixels, transposed, times the dense side's patches.
class PatchWeightGradient final : public CpuKernel {
 public:
  PatchWeightGradient(const KernelRequest& request, const Device& device)
      : problem_(request, op_of<ConvolutionWeightGradient>(request)),
        sources_(forward_phase(problem_.window, problem_.dense.channels).sources),
        lattice_(problem_.strided.grid, {}),
        filters_(problem_.strided.channels),
        columns_(problem_.weight_size / filters_),
        patch_stride_(patch_stride_for(columns_, sources_)),
        pixel_stride_(patch_stride_for(filters_, {})) {
    shares_ = GradientShares(device.threads, lattice_.count(), filters_,
                             kBlock * (patch_stride_ + pixel_stride_) * sizeof(float),
                             filters_ * patch_stride_ * sizeof(float), request.workspace_limit);
    patches_ = reserve<float>(kBlock * patch_stride_, shares_.tasks());
    pixels_ = reserve<float>(kBlock * pixel_stride_, shares_.tasks());
    sums_ = reserve<float>(filters_ * patch_stride_, shares_.strands);
  }

  std::string name() const override { return "patches"; }

 private:
  void run(const KernelArguments& arguments, Team& team) const override {
    team.run(shares_.tasks(), shares_.tasks(), [&](int64_t task, int /*worker*/) { run_task(arguments, task); });
    team.run_ranges(filters_, kGrain / columns_, [&](Range filters) {
      for (int64_t filter = filters.begin; filter < filters.end; ++filter) {
        float* total = output(arguments) + filter * columns_;
        std::copy_n(sums_.in(arguments) + filter * patch_stride_, columns_, total);
        for (int64_t strand = 1; strand < shares_.strands; ++strand) {
          add_floats(sums_.in(arguments, strand) + filter * patch_stride_, columns_, total);
        }
      }
    });
  }

  void run_task(const KernelArguments& arguments, int64_t task) const {
    const Input dense = problem_.dense.bound(arguments);
    const Input strided = problem_.strided.bound(arguments);
    const Range all = shares_.items_of(task);
    const Range filters = shares_.filters_of(task);
    float* patches = patches_.in(arguments, task);
    float* pixels = pixels_.in(arguments, task);
    float* sums = sums_.in(arguments, shares_.strand_of(task)) + filters.begin * patch_stride_;
    PointBlock points;
    PointBlock next;
    next.assign(lattice_, intersect(all, {all.begin, all.begin + kBlock}));
    for (int64_t first = all.begin; first < all.end; first += kBlock) {
      std::swap(points, next);
      next.assign(lattice_, intersect(all, {first + kBlock, first + 2 * kBlock}));
      points.gather(dense, sources_, patches, patch_stride_);
      points.for_each_row({}, [&](const Row& row, int64_t at) {
        float* to = pixels + at * pixel_stride_;
        const int dy = problem_.dy_input;
        if (dy < 0) return read_row(strided, row, filters, to, pixel_stride_);
        read_gradient_row(strided, {input(arguments, dy), input(arguments, dy + 1), input(arguments, dy + 2)}, row,
                          filters, to, pixel_stride_);
      });
      Lookahead lookahead;
      next.look_ahead(dense, sources_, lookahead);
      next.for_each_row({}, [&](const Row& row, int64_t /*at*/) { look_ahead(strided, row, lookahead); });
      lookahead.pace(points.size() * filters.size() * padded(columns_));
      for (int64_t column = 0; column < columns_; column += kPanel) {
        multiply({filters.size(),
                  std::min(kPanel, columns_ - column),
                  points.size(),
                  {pixels, pixel_stride_},
                  {patches + column, patch_stride_},
                  {sums + column, patch_stride_},
                  first > all.begin,
                  true},
                 lookahead);
      }
    }
  }

  WeightGradientProblem problem_;
  std::vector<Footing> sources_;
  Lattice lattice_;
  int64_t filters_;
  int64_t columns_;
  int64_t patch_stride_;
  int64_t pixel_stride_;
  GradientShares shares_;
  Scratch<float> patches_;
  Scratch<float> pixels_;
  Scratch<float> sums_;
};

}  // namespace

KernelPtr make_patch_convolution(const KernelRequest& request, const Device& device) {
  return std::make_shared<PatchConvolution>(request, device);
}

KernelPtr make_patch_weight_gradient(const KernelRequest& request, const Device& device) {
  return std::make_shared<PatchWeightGradient>(request, device);
}

}  // namespace ortrain::cpu
