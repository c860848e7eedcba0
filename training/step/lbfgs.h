// Limited-memory BFGS with a backtracking line search, on a vector in host memory.
#pragma once

#include <deque>
#include <functional>

#include "runtime/tensor.h"

namespace ortrain {

struct LossAndGradient {
  double loss = 0;
  Tensor gradient;
};

using Differentiable = std::function<LossAndGradient(const Tensor& point)>;

class Lbfgs {
 public:
  // Keeps two vectors for each of the last `history` steps.
  Lbfgs(Differentiable function, int64_t history) : function_(std::move(function)), history_(history) {}

  // Moves `point`, at which the function is `here`, and updates both. A full step is `rate` long. Gives false, and
  // changes neither, if no step lowers the loss.
  bool step(Tensor& point, LossAndGradient& here, double rate);

 private:
  struct Pair {
    Tensor move;
    Tensor change;         // Of the gradient.
    double curvature = 0;  // Their product.
  };

  Tensor direction(const Tensor& gradient) const;
  bool search(Tensor& point, LossAndGradient& here, double rate);
  void remember(Tensor move, Tensor change);

  Differentiable function_;
  size_t history_;
  std::deque<Pair> pairs_;
};

}  // namespace ortrain
