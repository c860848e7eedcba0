// The fused forms of convolution: our kernels prepare the operands and finish the result, and cuDNN does the rest.
#include <algorithm>
#include <numeric>

#include "backends/cuda/device/channels.h"
#include "backends/cuda/kernels/convolution_pieces.h"
#include "backends/cuda/kernels/recipes.h"
#include "backends/cuda/kernels/thin.h"

namespace ortrain::cuda {
namespace {

using Pass = ConvolutionProblem::Pass;

// The sources that make up one side of the window.
class JoinedSources {
 public:
  JoinedSources(const KernelRequest& request, const Sources& sources, int first_input, DType dtype) : dtype_(dtype) {
    int input = first_input;
    for (const Source& source : sources) {
      const Operand& x = request.inputs[input];
      require_fits_float(request, x);
      const AffineInputs affine(request, source.affine ? input + 1 : AffineInputs::kNone, source.activation);
      parts_.push_back({input, x.dtype, x.whole.back(), affine});
      side_.channels += x.whole.back();
      input += source.input_count();
    }
    side_.held = pixels_of(request.inputs[first_input]);
    side_.plain = parts_.size() == 1 && parts_[0].affine.is_identity() && parts_[0].dtype == dtype;
  }

  const ConvolutionSide& side() const { return side_; }

  void count_cost(const PieceSide& piece, Recipe& recipe) const {
    if (piece.staged_bytes > 0) recipe.launches += std::ssize(parts_);
    recipe.extra_bytes += 2 * piece.staged_bytes;
  }

  // Where cuDNN finds the piece, with `pitch` channels: in the operand, or else joined in `area`.
  const void* provide(const PieceSide& piece, int64_t pitch, void* area, CudaStream& stream,
                      const KernelArguments& arguments) const {
    if (piece.staged_bytes == 0) return Array(arguments.inputs[parts_[0].input], dtype_).from(piece.first).data;
    int64_t first = 0;
    for (const Part& part : parts_) {
      enqueue(ChannelMap{.source = {arguments.inputs[part.input], part.dtype},
                         .source_box = pixel_box(side_.held),
                         .source_pitch = part.channels,
                         .target = Array(area, dtype_).from(first),
                         .target_box = pixel_box(piece.region),
                         .target_pitch = pitch,
                         .channels = part.channels,
                         .target_channels = &part == &parts_.back() ? pitch - first : part.channels,
                         .affine = part.affine.bind(arguments)},
              stream.handle());
      first += part.channels;
    }
    return area;
  }

 private:
  struct Part {
    int input;
    DType dtype;
    int64_t channels;
    AffineInputs affine;
  };

  DType dtype_;
  std::vector<Part> parts_;
  ConvolutionSide side_;
};

// Copies a weight to one with more or fewer filters and channels. Those that it gains are zeros.
ChannelMap weight_map(Array source, const Shape& from, Array target, const Shape& to) {
  const auto box = [](const Shape& shape) {
    return pixel_box(whole({shape.front(), element_count(shape) / shape.front() / shape.back()}));
  };
  return {.source = source,
          .source_box = box(from),
          .source_pitch = from.back(),
          .target = target,
          .target_box = box(to),
          .target_pitch = to.back(),
          .channels = std::min(from.back(), to.back()),
          .target_channels = to.back()};
}

// What both kernels have: the pieces, and the areas of the workspace.
struct PiecewiseConvolution {
  // `weight` and `other_bytes` are the kernel's own needs, which the pieces must leave room for.
  PiecewiseConvolution(ConvolutionTask job, const KernelRequest& request, const Operand& weight, int64_t other_bytes,
                       EngineChooser& engines)
      : task(std::move(job)), padded_weight(task.padded_weight()) {
    weight_is_staged = weight.dtype != task.dtype || weight.whole != padded_weight;
    const int64_t weight_bytes = TensorType{padded_weight, task.dtype}.bytes();
    const bool sums_pieces = task.pass == Pass::weight_gradient;
    weight_area = layout.add(weight_is_staged || sums_pieces ? weight_bytes : 0);
    other_area = layout.add(other_bytes);
    cut = cut_convolution(task, request.workspace_limit - layout.bytes(), engines);
    weight_is_staged = weight_is_staged || (sums_pieces && cut.pieces.size() > 1);
    dense_area = layout.add(cut.dense_bytes);
    strided_area = layout.add(cut.strided_bytes);
    engine_area = layout.add(cut.engine_bytes);
  }

  Recipe bare_recipe() const {
    return {.method = cut.method(), .workspace_bytes = layout.bytes(), .launches = std::ssize(cut.pieces)};
  }

  ConvolutionTask task;
  Shape padded_weight;
  bool weight_is_staged = false;
  ConvolutionPieces cut;
  WorkspaceLayout layout;
  int64_t weight_area = 0;
  int64_t other_area = 0;
  int64_t dense_area = 0;
  int64_t strided_area = 0;
  int64_t engine_area = 0;
};

class FusedConvolution {
 public:
  // An input gradient's result may be only some of the weight's channels, from `first_channel` on.
  FusedConvolution(const Convolution& op, const KernelRequest& request, EngineChooser& engines,
                   int64_t first_channel = 0)
      : op_(op),
        request_(request),
        first_channel_(first_channel),
        forward_(op.direction == Convolution::Direction::forward),
        sources_(request, op.sources, 0, arithmetic_type(request)),
        shares_(op.split.empty() ? Shape{request.outputs[0].whole.back()} : op.split),
        result_{pixels_of(request.outputs[0]), std::reduce(shares_.begin(), shares_.end()),
                shares_.size() == 1 && !op.gated && request.outputs[0].dtype == arithmetic_type(request)},
        core_(task(), request, request.inputs[op.weight_input()],
              has_statistics() ? sums_workspace_bytes(moment_columns()) : 0, engines) {
    require_fits_float(request, request.inputs[op.weight_input()]);
    if (op.bias) require_f32(request, request.inputs[op.bias_input()]);
  }

  Recipe recipe() const {
    Recipe recipe = core_.bare_recipe();
    for (const ConvolutionPiece& piece : core_.cut.pieces) {
      sources_.count_cost(forward_ ? piece.dense : piece.strided, recipe);
      if (result_is_staged()) recipe.launches += std::ssize(shares_);
      recipe.extra_bytes += 2 * (forward_ ? piece.strided : piece.dense).staged_bytes;
    }
    if (core_.weight_is_staged) {
      ++recipe.launches;
      recipe.extra_bytes += 2 * TensorType{core_.padded_weight, core_.task.dtype}.bytes();
    }
    if (has_statistics()) {
      recipe.launches += 2;
      recipe.extra_bytes += 2 * sums_workspace_bytes(moment_columns());
    }
    if (needs_finishing() && !has_statistics()) ++recipe.launches;
    const int result_passes = needs_finishing() ? 2 : (has_statistics() ? 1 : 0);
    recipe.extra_bytes += result_passes * request_.outputs[0].bytes();
    return recipe;
  }

  void operator()(CudaStream& stream, const KernelArguments& arguments) const {
    const void* weight = provide_weight(stream, arguments);
    const Array output = output_array(request_, arguments, 0);
    if (core_.task.accumulate && arguments.inputs[op_.addend_input()] != output.data) {
      enqueue(result_map(input_array(request_, arguments, op_.addend_input()), output), stream.handle());
    }
    void* source_area = in_workspace(arguments, forward_ ? core_.dense_area : core_.strided_area);
    void* result_area = in_workspace(arguments, forward_ ? core_.strided_area : core_.dense_area);
    for (const ConvolutionPiece& piece : core_.cut.pieces) {
      const PieceSide& given = forward_ ? piece.dense : piece.strided;
      const PieceSide& made = forward_ ? piece.strided : piece.dense;
      const void* x = sources_.provide(given, core_.task.padded(sources_.side()), source_area, stream, arguments);
      const void* y = result_is_staged() ? result_area : output.from(made.first).data;
      piece.plan.execute(stream, forward_ ? x : y, weight, forward_ ? y : x,
                         in_workspace(arguments, core_.engine_area));
      if (result_is_staged()) deliver({y, core_.task.dtype}, made.region, stream, arguments);
    }
    finish(stream, arguments);
  }

 private:
  ConvolutionTask task() const {
    ConvolutionTask task{.pass = forward_ ? Pass::forward : Pass::input_gradient,
                         .dtype = arithmetic_type(request_),
                         .window = op_.window,
                         .groups = op_.groups,
                         .dense = forward_ ? sources_.side() : result_,
                         .strided = forward_ ? result_ : sources_.side()};
    task.accumulate = op_.addend && task.can_skip_staging(result_);
    return task;
  }

  Columns moment_columns() const { return columns_of(request_.outputs[0], request_.outputs.back(), Columns::kSumming); }

  bool has_statistics() const { return op_.statistics != Statistics::none; }
  bool result_is_staged() const { return !core_.task.can_skip_staging(result_); }
  // Whether the output still lacks its bias or activation after the last piece.
  bool needs_finishing() const { return !result_is_staged() && (op_.bias || !op_.activation.is_identity()); }

  ChannelMap result_map(Array source, Array target) const {
    return packed_map(source, target, pixel_box(result_.held), result_.channels);
  }

  Affine epilogue(const KernelArguments& arguments, int64_t first_channel) const {
    if (!op_.bias) return {.activation = op_.activation};
    return {.shift = static_cast<const float*>(arguments.inputs[op_.bias_input()]) + first_channel,
            .activation = op_.activation};
  }

  const void* provide_weight(CudaStream& stream, const KernelArguments& arguments) const {
    const Array given = input_array(request_, arguments, op_.weight_input());
    if (!core_.weight_is_staged) return given.data;
    const Array staged(in_workspace(arguments, core_.weight_area), core_.task.dtype);
    enqueue(
        weight_map(given.from(first_channel_), request_.inputs[op_.weight_input()].whole, staged, core_.padded_weight),
        stream.handle());
    return staged.data;
  }

  // From the workspace to the outputs, with the addend, the bias and the activation.
  void deliver(Array staged, const Region& region, CudaStream& stream, const KernelArguments& arguments) const {
    const int64_t first_pixel = offset_of(region, result_.held);
    int64_t first_channel = 0;
    for (int i = 0; i < std::ssize(shares_); ++i) {
      const Array target = output_array(request_, arguments, i).from(first_pixel * shares_[i]);
      ChannelMap map = packed_map(staged.from(first_channel), target, pixel_box(region), shares_[i]);
      map.source_pitch = core_.task.padded(result_);
      map.affine = epilogue(arguments, first_channel);
      map.gated = op_.gated;
      if (op_.addend) map.addend = input_array(request_, arguments, op_.addend_input()).from(first_pixel * shares_[i]);
      enqueue(map, stream.handle());
      first_channel += shares_[i];
    }
  }

  // One pass over the output for all that is left to do.
  void finish(CudaStream& stream, const KernelArguments& arguments) const {
    const Array output = output_array(request_, arguments, 0);
    if (has_statistics()) {
      enqueue(ChannelMoments{moment_columns(), output, needs_finishing(), epilogue(arguments, 0),
                             sums_into(request_, arguments, core_.other_area)},
              stream.handle());
    } else if (needs_finishing()) {
      ChannelMap map = result_map(output, output);
      map.affine = epilogue(arguments, 0);
      enqueue(map, stream.handle());
    }
  }

  Convolution op_;
  KernelRequest request_;
  int64_t first_channel_;
  bool forward_;
  JoinedSources sources_;
  Shape shares_;  // The channels of each output.
  ConvolutionSide result_;
  PiecewiseConvolution core_;
};

// cuDNN writes the gradient in its operands' type, so each piece's is added to the f32 output by our own kernel.
class FusedWeightGradient {
 public:
  FusedWeightGradient(const ConvolutionWeightGradient& op, const KernelRequest& request, EngineChooser& engines)
      : output_(request.outputs[0]),
        dense_(request, op.dense, 0, arithmetic_type(request)),
        strided_(request, op.strided, op.first_strided_input(), arithmetic_type(request)),
        core_({Pass::weight_gradient, arithmetic_type(request), op.window, op.groups, dense_.side(), strided_.side()},
              request, output_, 0, engines) {}

  Recipe recipe() const {
    Recipe recipe = core_.bare_recipe();
    for (const ConvolutionPiece& piece : core_.cut.pieces) {
      dense_.count_cost(piece.dense, recipe);
      strided_.count_cost(piece.strided, recipe);
      if (core_.weight_is_staged) {
        ++recipe.launches;
        recipe.extra_bytes += 3 * output_.bytes();
      }
    }
    return recipe;
  }

  void operator()(CudaStream& stream, const KernelArguments& arguments) const {
    const ConvolutionTask& task = core_.task;
    const Array output(arguments.outputs[0], output_.dtype);
    const Array share = core_.weight_is_staged ? Array(in_workspace(arguments, core_.weight_area), task.dtype) : output;
    ChannelMap sum = weight_map(share, core_.padded_weight, output, output_.whole);
    for (const ConvolutionPiece& piece : core_.cut.pieces) {
      const void* x = dense_.provide(piece.dense, task.padded(task.dense), in_workspace(arguments, core_.dense_area),
                                     stream, arguments);
      const void* dy = strided_.provide(piece.strided, task.padded(task.strided),
                                        in_workspace(arguments, core_.strided_area), stream, arguments);
      piece.plan.execute(stream, x, share.data, dy, in_workspace(arguments, core_.engine_area));
      if (core_.weight_is_staged) enqueue(sum, stream.handle());
      sum.addend = output;
    }
  }

 private:
  Operand output_;
  JoinedSources dense_;
  JoinedSources strided_;
  PiecewiseConvolution core_;
};

template <typename Fused>
Recipe recipe_running(Fused fused) {
  Recipe recipe = fused.recipe();
  recipe.enqueue = std::move(fused);
  return recipe;
}

// The gradient of a concatenation. A call for each part reads dy again, but spares writing, reading and copying apart
// their joined result.
bool runs_part_by_part(const Convolution& op) {
  return op.direction == Convolution::Direction::input_gradient && !op.split.empty() && !op.bias &&
         op.sources.size() == 1 && op.sources[0].is_plain() &&
         std::ranges::all_of(op.split, [](int64_t channels) { return channels % kPacket == 0; });
}

Recipe part_by_part(const Convolution& op, const KernelRequest& request, EngineChooser& engines) {
  Convolution unsplit = op;
  unsplit.split.clear();
  Recipe all{.launches = 0, .extra_bytes = -request.inputs[0].bytes()};
  std::vector<Recipe> parts;
  int64_t first_channel = 0;
  for (const Operand& output : request.outputs) {
    KernelRequest one = request;
    one.outputs = {output};
    const Recipe& part = parts.emplace_back(recipe_running(FusedConvolution(unsplit, one, engines, first_channel)));
    first_channel += output.whole.back();
    all.method = text("{}, for each of {} results", part.method, op.split.size());
    all.workspace_bytes = std::max(all.workspace_bytes, part.workspace_bytes);
    all.launches += part.launches;
    all.extra_bytes += request.inputs[0].bytes() + part.extra_bytes;
  }
  all.enqueue = [parts](CudaStream& stream, const KernelArguments& arguments) {
    for (size_t i = 0; i < parts.size(); ++i) {
      KernelArguments one = arguments;
      one.outputs = {arguments.outputs[i]};
      parts[i].enqueue(stream, one);
    }
  };
  return all;
}

// A side that is not one plain tensor is written to the workspace, and read from there.
int64_t staging_bytes(const Sources& sources, const Signature& signature, int input) {
  if (sources.size() == 1 && sources[0].is_plain()) return 0;
  int64_t bytes = 0;
  for (const Source& source : sources) {
    bytes += 2 * signature.inputs[input].bytes();
    input += source.input_count();
  }
  return bytes;
}

}  // namespace

Recipe recipe_for(const Convolution& op, const KernelRequest& request, const Libraries& libraries) {
  if (std::optional<Recipe> thin = thin_recipe(op, request)) return std::move(*thin);
  if (runs_part_by_part(op)) return part_by_part(op, request, libraries.engines());
  return recipe_running(FusedConvolution(op, request, libraries.engines()));
}

Recipe recipe_for(const ConvolutionWeightGradient& op, const KernelRequest& request, const Libraries& libraries) {
  if (std::optional<Recipe> thin = thin_recipe(op, request)) return std::move(*thin);
  check(!op.through_normalize, "only thin layers take {}", op.describe());
  return recipe_running(FusedWeightGradient(op, request, libraries.engines()));
}

std::optional<int64_t> overhead_bytes(const Convolution& op, const Signature& signature) {
  if (is_thin(op, signature)) return 0;
  if (runs_part_by_part(op)) return (std::ssize(op.split) - 1) * signature.inputs[0].bytes();
  int64_t result = 0;
  for (size_t i = 0; i < std::max<size_t>(op.split.size(), 1); ++i) result += signature.outputs[i].bytes();
  const bool is_rewritten = op.bias || !op.activation.is_identity() || !op.split.empty();
  return staging_bytes(op.sources, signature, 0) + result * (is_rewritten                        ? 2
                                                             : op.statistics != Statistics::none ? 1
                                                                                                 : 0);
}

std::optional<int64_t> overhead_bytes(const ConvolutionWeightGradient& op, const Signature& signature) {
  if (is_thin(op, signature)) return 0;
  if (op.through_normalize) return std::nullopt;
  return staging_bytes(op.dense, signature, 0) + staging_bytes(op.strided, signature, op.first_strided_input());
}

}  // namespace ortrain::cuda
