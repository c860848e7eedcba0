#include "backends/cuda/device/channels.h"

#include <algorithm>

#include "backends/cuda/kernels/recipes.h"

namespace ortrain::cuda {
namespace {

static_assert(ChannelGradient::kMostProjected == ChannelAffine::kMostProjected);

Recipe gradient_recipe(const ChannelAffine& op, const KernelRequest& request, bool takes_sums) {
  require_fits_float(request, request.inputs[0]);
  require_fits_float(request, request.inputs[1]);
  if (op.projected) require_f32(request, request.inputs.back());
  const Columns shape =
      columns_of(request.inputs[1], request.inputs[2], takes_sums ? Columns::kSumming : Columns::kMapping);
  const AffineInputs affine(request, 2, op.activation);
  const AffineInputs line(request, request.inputs.size() >= 6 ? 4 : AffineInputs::kNone, {});
  const int projected = op.projected ? static_cast<int>(request.inputs[0].region.back().size()) : 0;
  const auto launch = [=](CudaStream& stream, const KernelArguments& arguments) {
    ChannelGradient gradient{.shape = shape,
                             .dy = input_array(request, arguments, 0),
                             .x = input_array(request, arguments, 1),
                             .affine = affine.bind(arguments),
                             .line = line.bind(arguments),
                             .projected = projected};
    if (request.outputs.size() != 2) gradient.result = output_array(request, arguments, 0);
    if (projected > 0) gradient.projection = static_cast<const float*>(arguments.inputs.back());
    if (takes_sums) gradient.sums = sums_into(request, arguments);
    enqueue(gradient, stream.handle());
  };
  return takes_sums ? summing({"channel sums", launch}, sums_workspace_bytes(shape))
                    : Recipe{"channel gradient", launch};
}

Pooling pooling_geometry(const Window& window, const Operand& x, const Operand& pooled) {
  Pooling pooling{
      .channels = x.region.back().size(), .x_box = pixel_box(pixels_of(x)), .pooled_box = pixel_box(pixels_of(pooled))};
  size_t axis = kPixelAxes - window.size();
  for (const WindowAxis& along : window) {
    pooling.size[axis] = static_cast<int>(along.size);
    pooling.stride[axis] = along.stride;
    pooling.dilation[axis] = along.dilation;
    pooling.pad[axis++] = along.pad;
  }
  return pooling;
}

}  // namespace

Recipe recipe_for(const Moments& /*op*/, const KernelRequest& request) {
  require_fits_float(request, request.inputs[0]);
  const Columns shape = columns_of(request.inputs[0], request.outputs[0], Columns::kSumming);
  const auto launch = [=](CudaStream& stream, const KernelArguments& arguments) {
    enqueue(
        ChannelMoments{.shape = shape, .x = input_array(request, arguments, 0), .sums = sums_into(request, arguments)},
        stream.handle());
  };
  return summing({"channel sums", launch}, sums_workspace_bytes(shape));
}

Recipe recipe_for(const NormalizeSums& op, const KernelRequest& request) { return gradient_recipe(op, request, true); }

Recipe recipe_for(const Normalize& op, const KernelRequest& request) {
  require_fits_float(request, request.inputs[0]);
  const Columns flat = columns_of(request.inputs[0], request.inputs[1], Columns::kMapping);
  const PixelBox box = pixel_box(whole({flat.samples, flat.pixels}));
  const AffineInputs affine(request, 1, op.activation);
  return {"channel map", [=](CudaStream& stream, const KernelArguments& arguments) {
            ChannelMap map =
                packed_map(input_array(request, arguments, 0), output_array(request, arguments, 0), box, flat.channels);
            map.affine = affine.bind(arguments);
            enqueue(map, stream.handle());
          }};
}

Recipe recipe_for(const NormalizeGradient& op, const KernelRequest& request) {
  return gradient_recipe(op, request, false);
}

Recipe recipe_for(const MaxPool& op, const KernelRequest& request) {
  require_fits_float(request, request.inputs[0]);
  const Pooling geometry = pooling_geometry(op.window, request.inputs[0], request.outputs[0]);
  const AffineInputs affine(request, op.source.affine ? 1 : AffineInputs::kNone, op.source.activation);
  return {"pooling", [=](CudaStream& stream, const KernelArguments& arguments) {
            Pooling pooling = geometry;
            pooling.x = input_array(request, arguments, 0);
            pooling.affine = affine.bind(arguments);
            pooling.pooled = output_array(request, arguments, 0);
            enqueue(pooling, stream.handle());
          }};
}

Recipe recipe_for(const MaxPoolGradient& op, const KernelRequest& request) {
  require_fits_float(request, request.inputs[0]);
  require_fits_float(request, request.inputs[1]);
  PoolingGradient geometry{.pooling = pooling_geometry(op.window, request.inputs[1], request.inputs[0]),
                           .dx_box = pixel_box(pixels_of(request.outputs[0]))};
  const AffineInputs affine(request, op.source.affine ? 2 : AffineInputs::kNone, op.source.activation);
  geometry.pooling.affine = affine.unbound();
  const auto launch = [=](CudaStream& stream, const KernelArguments& arguments) {
    PoolingGradient gradient = geometry;
    gradient.pooling.pooled = input_array(request, arguments, 0);
    gradient.pooling.x = input_array(request, arguments, 1);
    gradient.pooling.affine = affine.bind(arguments);
    gradient.dx = output_array(request, arguments, 0);
    if (op.addend) gradient.addend = input_array(request, arguments, op.addend_input());
    if (op.sums) gradient.sums = sums_into(request, arguments);
    enqueue(gradient, stream.handle());
  };
  const Recipe recipe{"pooling gradient", launch};
  return op.sums ? summing(recipe, sums_workspace_bytes(geometry)) : recipe;
}

std::optional<int64_t> overhead_bytes(const MaxPoolGradient& op, const Signature& /*signature*/) {
  const auto tiles = [](const WindowAxis& axis) { return axis.size == axis.stride && axis.dilation == 1; };
  return !op.sums || std::ranges::all_of(op.window, tiles) ? std::optional(0) : std::nullopt;
}

}  // namespace ortrain::cuda
