// Convolution and its two gradients. The dense side x is [N, spatial..., C], the strided side y is [N, spatial..., K],
// and the weight is [K, window..., C / groups] in all three.
#pragma once

#include "ops/window.h"
#include "runtime/graph.h"

namespace ortrain {

// Which sums of an activation are taken: none, over all but the channels, or over the spatial axes alone.
enum class Statistics { none, per_channel, per_sample };

// [1 or N, 1..., C]
Shape statistics_shape(Statistics statistics, const Shape& activation);

// Inputs: the sources, the weight, then a bias [channels] if `bias`, then a tensor of the result's shape if `addend`.
// The result is activation(convolution + bias + addend). If `gated`, it is (convolution + bias) times the activation's
// derivative at the addend: the gradient through an activation that came before the forward convolution.
// Outputs: the result, cut along the channels if `split` is not empty; then, unless `statistics` is none, the f64 sums
// of the result and of its squares, as Moments gives them. A split result has no addend and no statistics.
class Convolution final : public Op {
 public:
  // The input gradient runs from the strided side to the dense side. It is also ONNX's ConvTranspose.
  enum class Direction { forward, input_gradient };

  Convolution(Direction direction, Window window, Shape extents, int64_t groups = 1, bool bias = false);

  Direction direction;
  Window window;
  Shape extents;  // The result's spatial extents.
  int64_t groups;
  bool bias;
  // The rest is set by fusion, after differentiation. Only ungrouped convolutions get several sources or a split.
  Sources sources{Source{}};
  bool addend = false;
  bool gated = false;
  Activation activation;
  Shape split;
  Statistics statistics = Statistics::none;

  int weight_input() const { return input_count(sources); }
  int bias_input() const { return weight_input() + 1; }
  int addend_input() const { return bias_input() + (bias ? 1 : 0); }

  std::string name() const override;
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  Domain domain(const Signature& signature) const override;
  Region reads(const Signature& signature, const Domain& domain, int input, const Region& part) const override;
  Shape local_form(const Region& part, const std::vector<Region>& reads) const override;
  double flops(const Signature& signature) const override;
  bool is_cheap() const override { return false; }
  bool may_overwrite(int output, int input) const override { return addend && output == 0 && input == addend_input(); }
  Narrowing narrowing() const override { return Narrowing::multiplies; }
  InputRole role(const Signature& signature, int input) const override;
};

// Inputs: the sources of the dense side, then those of the strided side. Output: the weight's gradient, always f32.
// The domain is the strided side, and all of it is reduced.
// If `through_normalize`, the strided side is what NormalizeGradient would give. Its one source holds that op's x,
// scale and shift, and three more inputs its dy, slope and offset.
class ConvolutionWeightGradient final : public Op {
 public:
  ConvolutionWeightGradient(Window window, int64_t groups) : window(std::move(window)), groups(groups) {}

  Window window;
  int64_t groups;
  Sources dense{Source{}};
  Sources strided{Source{}};
  bool through_normalize = false;

  int first_strided_input() const { return input_count(dense); }
  int dy_input() const { return first_strided_input() + input_count(strided); }

  std::string name() const override { return "ConvolutionWeightGradient"; }
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  Domain domain(const Signature& signature) const override;
  Region reads(const Signature& signature, const Domain& domain, int input, const Region& part) const override;
  Shape local_form(const Region& part, const std::vector<Region>& reads) const override;
  double flops(const Signature& signature) const override;
  bool is_cheap() const override { return false; }
  Narrowing narrowing() const override { return Narrowing::multiplies; }
  InputRole role(const Signature& signature, int input) const override;
};

}  // namespace ortrain
