// The host side of the operations in array.h. Moving elements keeps every bit, which the huge ends of slices need.
#pragma once

#include "models/lowering/array.h"

namespace ortrain {

// Zeros. Throws an Error for a tensor too large to be a folded constant.
Tensor folded_tensor(const Shape& shape, DType dtype);

Tensor fold_concat(const Arrays& parts, int axis);
Tensor fold_broadcast(const Tensor& x, const Shape& shape);
Tensor fold_picks(const Tensor& x, const Picks& picks, double fill);
// In double, then rounded to the type: towards zero if it is an integer.
Tensor fold_formula(const Arrays& operands, const Formula& formula, const Shape& shape, ElementType type);
Tensor fold_reduction(const Tensor& x, Combiner combiner, const std::vector<int>& axes);

}  // namespace ortrain
