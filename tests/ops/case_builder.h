// What the lists of cases are written with.
#pragma once

#include "tests/ops/cases.h"
#include "tests/support/support.h"

namespace ortrain::testing {

class CaseBuilder {
 public:
  Tensor random(const Shape& shape, float low = -1, float high = 1) { return random_tensor(shape, ++seed_, low, high); }

  // Values in (-1, 1), no two of them and none of them and zero so close that a small step could cross a kink.
  Tensor distinct(const Shape& shape) {
    Tensor tensor(shape);
    const int64_t slots = tensor.size() + tensor.size() % 2;
    constexpr int64_t kPrime = 7919;
    const uint64_t first = ++seed_;
    for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, (2.0 * ((first + i * kPrime) % slots) + 1) / slots - 1);
    return tensor;
  }

  template <typename T>
  void add(const std::string& name, const T& op, std::vector<Tensor> inputs, bool differentiable = false) {
    cases.push_back({name, std::make_shared<const T>(op), std::move(inputs), differentiable});
  }

  std::vector<OpCase> cases;

 private:
  uint64_t seed_ = 0;
};

inline constexpr bool kDifferentiable = true;

}  // namespace ortrain::testing
