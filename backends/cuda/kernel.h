// A Kernel made from a recipe, and what the recipes share.
#pragma once

#include <utility>

#include "backends/cuda/device/columns.h"
#include "backends/cuda/stream.h"

namespace ortrain::cuda {

struct Recipe {
  std::string method;
  // Called with the stream's GPU current.
  std::function<void(CudaStream&, const KernelArguments&)> enqueue;
  int64_t workspace_bytes = 0;
  int64_t kept_bytes = 0;

  int64_t launches = 1;
  int64_t extra_bytes = 0;
};

class CudaKernel final : public GpuKernel {
 public:
  // `try_engines` is null if the recipe has none of cuDNN's.
  CudaKernel(Recipe recipe, KernelRequest request, std::function<bool()> try_engines)
      : recipe_(std::move(recipe)), request_(std::move(request)), try_engines_(std::move(try_engines)) {}

  std::string name() const override { return recipe_.method; }
  int64_t workspace_bytes() const override { return recipe_.workspace_bytes; }
  int64_t kept_bytes() const override { return recipe_.kept_bytes; }
  int64_t launches() const override { return recipe_.launches; }
  int64_t extra_bytes() const override { return recipe_.extra_bytes; }
  void launch(Stream& stream, const KernelArguments& arguments, const std::string& layer) const override;

  const KernelRequest& request() const override { return request_; }
  bool calls_library() const override { return try_engines_ || request_.op->name() == "MatMul"; }
  bool engines_pass() const override { return !try_engines_ || try_engines_(); }

 private:
  Recipe recipe_;
  KernelRequest request_;
  std::function<bool()> try_engines_;
};

// Lays areas out one after another, each aligned.
class WorkspaceLayout {
 public:
  int64_t add(int64_t bytes) { return std::exchange(end_, end_ + round_up(bytes, kBufferAlignment)); }
  int64_t bytes() const { return end_; }

 private:
  int64_t end_ = 0;
};

inline std::byte* in_workspace(const KernelArguments& arguments, int64_t offset) {
  return static_cast<std::byte*>(arguments.workspace) + offset;
}

inline Array input_array(const KernelRequest& request, const KernelArguments& arguments, int input) {
  return {arguments.inputs[input], request.inputs[input].dtype};
}

inline Array output_array(const KernelRequest& request, const KernelArguments& arguments, int output) {
  return {arguments.outputs[output], request.outputs[output].dtype};
}

// For the kernel's last `count` outputs.
inline SliceSums sums_into(const KernelRequest& request, const KernelArguments& arguments, int64_t workspace_offset = 0,
                           int count = 2) {
  SliceSums sums{.count = count, .workspace = reinterpret_cast<double*>(in_workspace(arguments, workspace_offset))};
  for (int i = 0; i < count; ++i)
    sums.results[i] = output_array(request, arguments, static_cast<int>(request.outputs.size()) - count + i);
  return sums;
}

// An activation of any rank as [samples, pixels, channels]. Samples that share `per_channel` count as one.
inline Columns columns_of(const Operand& activation, const Operand& per_channel, Columns::Runs runs) {
  const int64_t samples = per_channel.region.front().size();
  const int64_t channels = activation.region.back().size();
  return {samples, activation.size() / channels / samples, channels, runs};
}

// Makes a recipe that ends with launch_sums().
inline Recipe summing(Recipe recipe, int64_t workspace_bytes) {
  recipe.workspace_bytes = workspace_bytes;
  recipe.extra_bytes = 2 * workspace_bytes;
  recipe.launches = 2;
  return recipe;
}

inline bool is_narrow(DType dtype) { return dtype == DType::bf16 || dtype == DType::f16; }
// Whether our packets hold the type.
inline bool fits_float(DType dtype) { return dtype == DType::f32 || is_narrow(dtype); }
// The first narrow type among the inputs, or f32.
DType arithmetic_type(const KernelRequest& request);

// These throw an Error if the operand has another type.
void require_fits_float(const KernelRequest& request, const Operand& operand);
void require_f32(const KernelRequest& request, const Operand& operand);

// Of a region of samples and up to three spatial axes, with no channels.
PixelBox pixel_box(const Region& pixels);
inline Region pixels_of(const Operand& activation) { return {activation.region.begin(), activation.region.end() - 1}; }

// A scale and a shift among the inputs, followed by an activation.
class AffineInputs {
 public:
  static constexpr int kNone = -1;

  AffineInputs(const KernelRequest& request, int scale_input, Activation activation);
  bool is_identity() const { return scale_input_ == kNone && activation_.is_identity(); }
  // The numbers without their addresses, which is enough to share out the work.
  Affine unbound() const { return {.sample_stride = sample_stride_, .activation = activation_}; }
  Affine bind(const KernelArguments& arguments) const;

 private:
  int scale_input_;
  int64_t sample_stride_ = 0;
  Activation activation_;
};

}  // namespace ortrain::cuda
