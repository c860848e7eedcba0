#include "backends/cuda/device/channels.h"

#include "backends/cuda/kernels/recipes.h"

namespace ortrain::cuda {
namespace {

// An activation of any rank as [samples, pixels, channels]. Samples that share `per_channel` count as one.
struct Flat {
  Flat(const Operand& activation, const Operand& per_channel)
      : samples(per_channel.region.front().size()),
        channels(activation.region.back().size()),
        pixels(activation.size() / channels / samples) {}

  int64_t samples;
  int64_t channels;
  int64_t pixels;
};

Recipe sums_recipe(const KernelRequest& request, ChannelSums::Kind kind, int x, AffineInputs affine) {
  require_fits_float(request, request.inputs[0]);
  require_fits_float(request, request.inputs[x]);
  const Flat flat(request.inputs[x], request.outputs[0]);
  const ChannelSums shape{.kind = kind, .samples = flat.samples, .pixels = flat.pixels, .channels = flat.channels};
  const auto launch = [=](CudaStream& stream, const KernelArguments& arguments) {
    ChannelSums sums = shape;
    sums.x = input_array(request, arguments, x);
    sums.dy = input_array(request, arguments, 0);
    sums.affine = affine.bind(arguments);
    for (int i = 0; i < 2; ++i) sums.sums[i] = output_array(request, arguments, i);
    sums.workspace = static_cast<double*>(arguments.workspace);
    enqueue(sums, stream.handle());
  };
  return {.method = "channel sums", .enqueue = launch, .workspace_bytes = workspace_bytes(shape), .launches = 2};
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
  return sums_recipe(request, ChannelSums::Kind::moments, 0, {request, AffineInputs::kNone, {}});
}

Recipe recipe_for(const NormalizeSums& op, const KernelRequest& request) {
  return sums_recipe(request, ChannelSums::Kind::gradient, 1, {request, 2, op.activation});
}

Recipe recipe_for(const Normalize& op, const KernelRequest& request) {
  require_fits_float(request, request.inputs[0]);
  const Flat flat(request.inputs[0], request.inputs[1]);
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
  require_fits_float(request, request.inputs[0]);
  require_fits_float(request, request.inputs[1]);
  const Flat flat(request.inputs[1], request.inputs[2]);
  const AffineInputs affine(request, 2, op.activation);
  const AffineInputs statistics(request, request.inputs.size() > 4 ? 4 : AffineInputs::kNone, {});
  return {"channel gradient", [=](CudaStream& stream, const KernelArguments& arguments) {
            const Affine through = statistics.bind(arguments);
            enqueue(ChannelGradient{flat.samples, flat.pixels, flat.channels, input_array(request, arguments, 0),
                                    input_array(request, arguments, 1), output_array(request, arguments, 0),
                                    affine.bind(arguments), through.scale, through.shift},
                    stream.handle());
          }};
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
  const PoolingGradient geometry{.pooling = pooling_geometry(op.window, request.inputs[1], request.inputs[0]),
                                 .dx_box = pixel_box(pixels_of(request.outputs[0]))};
  const AffineInputs affine(request, op.source.affine ? 2 : AffineInputs::kNone, op.source.activation);
  return {"pooling gradient", [=](CudaStream& stream, const KernelArguments& arguments) {
            PoolingGradient gradient = geometry;
            gradient.pooling.pooled = input_array(request, arguments, 0);
            gradient.pooling.x = input_array(request, arguments, 1);
            gradient.pooling.affine = affine.bind(arguments);
            gradient.dx = output_array(request, arguments, 0);
            if (op.addend) gradient.addend = input_array(request, arguments, op.addend_input());
            enqueue(gradient, stream.handle());
          }};
}

}  // namespace ortrain::cuda
