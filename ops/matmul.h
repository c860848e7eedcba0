// Batched matrix products.
#pragma once

#include "runtime/graph.h"

namespace ortrain {

// [batch..., M, K] times [batch..., K, N], each stored with its last two axes swapped if its flag says so. Both inputs
// have the same rank, and batch axes of extent 1 broadcast. The domain is [batch..., M, N, K].
class MatMul final : public Op {
 public:
  MatMul(bool transpose_a, bool transpose_b) : transpose_a(transpose_a), transpose_b(transpose_b) {}

  bool transpose_a;
  bool transpose_b;

  std::string name() const override { return "MatMul"; }
  std::string describe() const override;
  std::vector<TensorType> infer(const std::vector<TensorType>& inputs) const override;
  void differentiate(GradientBuilder& builder) const override;
  Domain domain(const Signature& signature) const override;
  double flops(const Signature& signature) const override;
  bool is_cheap() const override { return false; }
  Narrowing narrowing() const override { return Narrowing::multiplies; }
};

}  // namespace ortrain
