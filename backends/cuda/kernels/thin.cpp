#include "backends/cuda/kernels/thin.h"

#include "backends/cuda/device/general.h"
#include "backends/cuda/device/thin.h"

namespace ortrain::cuda {
namespace {

bool is_one_plain(const Sources& sources) { return sources.size() == 1 && sources[0].is_plain(); }
bool has_short_filters(const Shape& weight) { return element_count(weight) / weight.front() <= Patches::kMostDepth; }

Signature unsplit(const KernelRequest& request) {
  Signature signature;
  for (const Operand& input : request.inputs) signature.inputs.push_back({input.whole, input.dtype});
  for (const Operand& output : request.outputs) signature.outputs.push_back({output.whole, output.dtype});
  return signature;
}

// Layers that are thin on both sides, with hardly any work, stay with cuDNN.
bool widens(const Convolution& op, const Signature& signature) {
  const Shape& weight = signature.inputs[op.weight_input()].shape;
  if (!is_one_plain(op.sources)) return false;
  if (op.direction == Convolution::Direction::forward) return has_short_filters(weight) && weight.front() >= kPacket;
  return is_pointwise(op.window, signature.outputs[0].shape, signature.inputs[0].shape) &&
         weight.front() <= Thinning::kMostResults && weight.back() >= kPacket;
}

bool thins(const Convolution& op, const Signature& signature) {
  const Shape& weight = signature.inputs[op.weight_input()].shape;
  return op.direction == Convolution::Direction::forward && op.sources.size() == 1 &&
         op.statistics == Statistics::none &&
         is_pointwise(op.window, signature.inputs[0].shape, signature.outputs[0].shape) &&
         weight.front() <= Thinning::kMostResults && weight.back() >= kPacket;
}

bool has_thin_dense_side(const ConvolutionWeightGradient& op, const Signature& signature) {
  const Shape& weight = signature.outputs[0].shape;
  return is_one_plain(op.dense) && has_short_filters(weight) && weight.front() >= kPacket;
}

Patches patches_of(const Window& window, const Operand& x) {
  Patches patches{.box = pixel_box(pixels_of(x)), .channels = x.whole.back()};
  const size_t first_axis = kPixelAxes - window.size();
  int64_t depth = patches.channels;
  for (size_t i = 0; i < window.size(); ++i) {
    patches.stride[first_axis + i] = window[i].stride;
    patches.pad[first_axis + i] = window[i].pad;
    patches.span[first_axis + i] = window[i].span();
    depth *= window[i].size;
  }
  patches.depth = static_cast<int>(depth);
  for (int j = 0; j < patches.depth; ++j) {
    patches.offset[j] = j % patches.channels;
    int64_t tap = j / patches.channels;
    int64_t stride = patches.channels;
    for (size_t i = window.size(); i-- > 0; tap /= window[i].size) {
      patches.reach[j][first_axis + i] = tap % window[i].size * window[i].dilation;
      patches.offset[j] += patches.reach[j][first_axis + i] * stride;
      stride *= patches.box.extent[first_axis + i];
    }
  }
  return patches;
}

// Samples are told apart only if something is kept for each.
Columns columns_over(const Operand& wide, bool by_sample, Columns::Runs runs) {
  const int64_t samples = by_sample ? wide.region.front().size() : 1;
  return {samples, element_count(pixels_of(wide)) / samples, wide.whole.back(), runs};
}

Affine epilogue_of(const Convolution& op, const KernelArguments& arguments) {
  return {.shift = op.bias ? static_cast<const float*>(arguments.inputs[op.bias_input()]) : nullptr,
          .activation = op.activation};
}

Recipe widening_recipe(const Convolution& op, const KernelRequest& request) {
  const Operand& result = request.outputs[0];
  Widening plan{.patches = patches_of(op.window, request.inputs[0]),
                .box = pixel_box(pixels_of(result)),
                .shape = columns_over(result, op.statistics == Statistics::per_sample, Widening::kRuns)};
  const bool forward = op.direction == Convolution::Direction::forward;
  plan.depth_stride = forward ? 1 : plan.shape.channels;
  plan.channel_stride = forward ? plan.patches.depth : 1;
  const bool takes_sums = op.statistics != Statistics::none;
  const auto launch = [=](CudaStream& stream, const KernelArguments& arguments) {
    Widening widening = plan;
    widening.patches.x = input_array(request, arguments, 0);
    widening.weight = input_array(request, arguments, op.weight_input());
    widening.epilogue = epilogue_of(op, arguments);
    widening.result = output_array(request, arguments, 0);
    if (takes_sums) widening.sums = sums_into(request, arguments);
    enqueue(widening, stream.handle());
  };
  const Recipe recipe{"thin input", launch};
  return takes_sums ? summing(recipe, sums_workspace_bytes(plan.shape)) : recipe;
}

Recipe thinning_recipe(const Convolution& op, const KernelRequest& request) {
  const AffineInputs source(request, op.sources[0].affine ? 1 : AffineInputs::kNone, op.sources[0].activation);
  const Columns shape = columns_over(request.inputs[0], source.unbound().sample_stride != 0, Columns::kMapping);
  return {"thin result", [=](CudaStream& stream, const KernelArguments& arguments) {
            enqueue(Thinning{.samples = shape.samples,
                             .pixels = shape.pixels,
                             .channels = shape.channels,
                             .results = static_cast<int>(request.outputs[0].whole.back()),
                             .x = input_array(request, arguments, 0),
                             .source = source.bind(arguments),
                             .weight = input_array(request, arguments, op.weight_input()),
                             .epilogue = epilogue_of(op, arguments),
                             .result = output_array(request, arguments, 0)},
                    stream.handle());
          }};
}

}  // namespace

bool is_thin(const Convolution& op, const Signature& signature) {
  return op.groups == 1 && !op.addend && op.split.empty() && (widens(op, signature) || thins(op, signature));
}

bool is_thin(const ConvolutionWeightGradient& op, const Signature& signature) {
  if (op.groups > 1 || op.dense.size() > 1 || op.strided.size() > 1) return false;
  const Shape& weight = signature.outputs[0].shape;
  return has_thin_dense_side(op, signature) ||
         (is_one_plain(op.strided) && weight.front() <= Thinning::kMostResults && weight.back() >= kPacket &&
          is_pointwise(op.window, signature.inputs[0].shape, signature.inputs[op.first_strided_input()].shape));
}

std::optional<Recipe> thin_recipe(const Convolution& op, const KernelRequest& request) {
  const Signature signature = unsplit(request);
  if (!is_thin(op, signature)) return std::nullopt;
  require_fits_float(request, request.inputs[0]);
  require_fits_float(request, request.inputs[op.weight_input()]);
  if (op.bias) require_f32(request, request.inputs[op.bias_input()]);
  return widens(op, signature) ? widening_recipe(op, request) : thinning_recipe(op, request);
}

std::optional<Recipe> thin_recipe(const ConvolutionWeightGradient& op, const KernelRequest& request) {
  const Signature signature = unsplit(request);
  if (!is_thin(op, signature)) return std::nullopt;
  const bool dense_is_thin = has_thin_dense_side(op, signature);
  const int thin = dense_is_thin ? 0 : op.first_strided_input();
  const int wide = dense_is_thin ? op.first_strided_input() : 0;
  require_fits_float(request, request.inputs[thin]);
  require_fits_float(request, request.inputs[wide]);
  const Source side = (dense_is_thin ? op.strided : op.dense)[0];
  const AffineInputs source(request, side.affine ? wide + 1 : AffineInputs::kNone, side.activation);
  const AffineInputs line(request, op.through_normalize ? op.dy_input() + 1 : AffineInputs::kNone, {});
  const ThinGradient plan{
      .patches = patches_of(op.window, request.inputs[thin]),
      .box = pixel_box(pixels_of(request.inputs[wide])),
      .shape = columns_over(request.inputs[wide], source.unbound().sample_stride != 0, ThinGradient::kRuns)};

  const int64_t depth = plan.patches.depth;
  const int64_t channels = plan.shape.channels;
  const Reduction sum_of_rows{.kept = dense_is_thin ? StridedAxes{2, {channels, depth}, {1, channels}}
                                                    : StridedAxes{1, {depth * channels}, {1}},
                              .reduced = {1, {plan.rows()}, {depth * channels}}};
  WorkspaceLayout layout;
  layout.add(plan.rows() * depth * channels * size_of(DType::f32));
  const int64_t sum_area = layout.add(workspace_bytes(sum_of_rows));
  const auto launch = [=](CudaStream& stream, const KernelArguments& arguments) {
    ThinGradient gradient = plan;
    gradient.patches.x = input_array(request, arguments, thin);
    gradient.x = input_array(request, arguments, wide);
    if (op.through_normalize) gradient.dy = input_array(request, arguments, op.dy_input());
    gradient.source = source.bind(arguments);
    gradient.line = line.bind(arguments);
    gradient.partials = static_cast<float*>(arguments.workspace);
    enqueue(gradient, stream.handle());
    Reduction sum = sum_of_rows;
    sum.input = {gradient.partials, DType::f32};
    sum.output = output_array(request, arguments, 0);
    sum.workspace = reinterpret_cast<double*>(in_workspace(arguments, sum_area));
    enqueue(sum, stream.handle());
  };
  return Recipe{.method = "thin gradient",
                .enqueue = launch,
                .workspace_bytes = layout.bytes(),
                .launches = workspace_bytes(sum_of_rows) > 0 ? 3 : 2,
                .extra_bytes = 2 * layout.bytes()};
}

}  // namespace ortrain::cuda
