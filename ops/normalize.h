// Batch, instance and group normalisation: two sums, a little arithmetic on them, and a scale and shift by channel.
// Activations are [N, ..., C], of rank 2 or more. Scales, shifts and sums are [1 or N, 1..., C], all of one shape.
#pragma once

#include "ops/convolution.h"

namespace ortrain {

// Input: x. Outputs: the sums of x and of its squares, in f64. Plain sums let any collective merge them. Kernels must
// keep the variance of data with a mean of 1000 deviations, so they add in double or shift each block first.
class Moments final : public Op {
 public:
  explicit Moments(Statistics statistics) : statistics(statistics) {}

  Statistics statistics;

  std::string name() const override { return "Moments"; }
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  Domain domain(const Signature& signature) const override;
};

// What Normalize and the two halves of its gradient share.
class ChannelAffine : public Op {
 public:
  explicit ChannelAffine(Activation activation = {}) : activation(activation) {}

  Activation activation;
  // Set by fusion, for the halves of the gradient. Then dy has only a few channels, K, and stands for its product with
  // a last input [K, 1..., C]: the input gradient of a network's head, which is never stored.
  bool projected = false;
  static constexpr int kMostProjected = 4;

  std::string describe() const override;
  Domain domain(const Signature& signature) const override;
  Narrowing narrowing() const override { return Narrowing::follows; }
  InputRole role(const Signature& signature, int input) const override;
};

// Inputs: x, scale, shift. Output: activation(x * scale + shift).
class Normalize final : public ChannelAffine {
 public:
  using ChannelAffine::ChannelAffine;

  std::string name() const override { return "Normalize"; }
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  bool may_overwrite(int /*output*/, int input) const override { return input == 0; }
  InputRole role(const Signature& signature, int input) const override;
};

// Inputs: dy, x, scale, shift. With g = dy * activation.derivative(x * scale + shift), the outputs are the f64 sums of
// g * x and of g: the gradients of the scale and of the shift. If `normalizes`, Normalize's result comes before them.
class NormalizeSums final : public ChannelAffine {
 public:
  using ChannelAffine::ChannelAffine;

  bool normalizes = false;

  std::string name() const override { return "NormalizeSums"; }
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
};

// Inputs: dy, x, scale, shift, and optionally slope and offset, which carry the gradient through the statistics.
// Output: g * scale + x * slope + offset, with g as above.
class NormalizeGradient final : public ChannelAffine {
 public:
  using ChannelAffine::ChannelAffine;

  std::string name() const override { return "NormalizeGradient"; }
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  bool may_overwrite(int /*output*/, int input) const override { return input == 1 || (input == 0 && !projected); }
};

struct MeanAndVariance {
  ValueId mean = kNoValue;
  ValueId variance = kNoValue;  // Biased.
};

// In f64. With `groups`, consecutive channels share their statistics, which are still given for each channel.
MeanAndVariance mean_and_variance(Graph& graph, ValueId x, Statistics statistics, int64_t groups = 0);
// (x - mean) / sqrt(variance + epsilon) * gamma + beta. All but x are [C] or [1 or N, 1..., C].
ValueId normalize(Graph& graph, ValueId x, MeanAndVariance statistics, ValueId gamma, ValueId beta, double epsilon);

// Lets each Normalize take in an activation that alone reads its result. Done before differentiation, this spares the
// backward pass a tensor a layer.
void absorb_activations(Graph& graph);

}  // namespace ortrain
