#include "backends/cuda/kernel.h"

#include <nvtx3/nvToolsExt.h>

namespace ortrain::cuda {
namespace {

// Names the launches within it in Nsight. It costs nothing unless a profiler is attached.
class TraceRange {
 public:
  explicit TraceRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
  ~TraceRange() { nvtxRangePop(); }
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
};

[[noreturn]] void refuse(const KernelRequest& request, const Operand& operand) {
  fail("a GPU cannot run {} on {} elements. Export the model in float32, or use --devices cpu:0.", request.op->name(),
       name_of(operand.dtype));
}

}  // namespace

void CudaKernel::launch(Stream& stream, const KernelArguments& arguments, const std::string& layer) const {
  auto& queue = static_cast<CudaStream&>(stream);
  const TraceRange layer_range(layer);
  const TraceRange method_range(recipe_.method);
  on_gpu(queue.gpu(), [&] { recipe_.enqueue(queue, arguments); }, layer);
}

DType arithmetic_type(const KernelRequest& request) {
  for (const Operand& input : request.inputs) {
    if (is_narrow(input.dtype)) return input.dtype;
  }
  return DType::f32;
}

void require_fits_float(const KernelRequest& request, const Operand& operand) {
  if (!fits_float(operand.dtype)) refuse(request, operand);
}

void require_f32(const KernelRequest& request, const Operand& operand) {
  if (operand.dtype != DType::f32) refuse(request, operand);
}

PixelBox pixel_box(const Region& pixels) {
  PixelBox box;
  for (size_t i = 0; i < pixels.size(); ++i) {
    const size_t axis = i == 0 ? 0 : kPixelAxes - pixels.size() + i;
    box.origin[axis] = pixels[i].begin;
    box.extent[axis] = pixels[i].size();
  }
  return box;
}

AffineInputs::AffineInputs(const KernelRequest& request, int scale_input, Activation activation)
    : scale_input_(scale_input), activation_(activation) {
  if (scale_input == kNone) return;
  require_f32(request, request.inputs[scale_input]);
  require_f32(request, request.inputs[scale_input + 1]);
  const Shape shape = request.inputs[scale_input].shape();
  if (shape.front() > 1) sample_stride_ = shape.back();
}

Affine AffineInputs::bind(const KernelArguments& arguments) const {
  if (scale_input_ == kNone) return {.activation = activation_};
  return {static_cast<const float*>(arguments.inputs[scale_input_]),
          static_cast<const float*>(arguments.inputs[scale_input_ + 1]), sample_stride_, activation_};
}

}  // namespace ortrain::cuda
