// Numbers that have overflowed are never saved, scored or written.
#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/error.h"
#include "runtime/tensor.h"

namespace ortrain {

// After this failure, unlike others, the weights are not worth saving.
class NotFinite : public Error {
 public:
  using Error::Error;
};

inline constexpr const char* kDiverged =
    "Training has diverged: try a lower --lr, --warmup or --clip-norm. What was saved before is unharmed.";

inline bool is_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

inline bool is_finite(const Tensor& tensor) { return tensor.dtype() != DType::f32 || is_finite(tensor.floats()); }

inline void require_finite(const std::string& name, const Tensor& variable) {
  if (!is_finite(variable)) throw NotFinite(text("'{}' is no longer finite. {}", name, kDiverged));
}

}  // namespace ortrain
