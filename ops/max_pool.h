// Max pooling and its gradient. Padding never wins; a window that holds nothing else gives minus infinity.
// A source's activation is a rectifier. Average pooling is a Resample.
#pragma once

#include "ops/window.h"
#include "runtime/graph.h"

namespace ortrain {

// Inputs: the source.
class MaxPool final : public Op {
 public:
  MaxPool(Window window, Shape extents) : window(std::move(window)), extents(std::move(extents)) {}

  Window window;
  Shape extents;  // The result's spatial extents.
  Source source;

  std::string name() const override { return "MaxPool"; }
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  Domain domain(const Signature& signature) const override;
  Region reads(const Signature& signature, const Domain& domain, int input, const Region& part) const override;
  Shape local_form(const Region& part, const std::vector<Region>& reads) const override;
  Narrowing narrowing() const override { return Narrowing::follows; }
  InputRole role(const Signature& signature, int input) const override;
};

// Inputs: the pooled tensor's gradient, the source, then a tensor to add to the result if `addend`.
// Output: the gradient of what the pool saw, that is, after the source's activation. Each window gives its gradient to
// its first maximum in row-major order. The source's region holds every window that touches the output's region, so it
// can differ from that region on either side. If `sums`, it holds that region too, the source is affine, and two more
// outputs are what NormalizeSums would give for the first one and the source.
class MaxPoolGradient final : public Op {
 public:
  explicit MaxPoolGradient(Window window) : window(std::move(window)) {}

  Window window;
  Source source;
  bool addend = false;
  bool sums = false;

  int addend_input() const { return 1 + source.input_count(); }

  std::string name() const override { return "MaxPoolGradient"; }
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  Domain domain(const Signature& signature) const override;
  Region reads(const Signature& signature, const Domain& domain, int input, const Region& part) const override;
  Shape local_form(const Region& part, const std::vector<Region>& reads) const override;
  bool may_overwrite(int output, int input) const override { return addend && output == 0 && input == addend_input(); }
  Narrowing narrowing() const override { return Narrowing::follows; }
  InputRole role(const Signature& signature, int input) const override;
};

}  // namespace ortrain
