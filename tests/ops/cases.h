// One list of examples of every primitive in every fused form, for all the checks of ops and of back ends.
#pragma once

#include "runtime/op.h"

namespace ortrain::testing {

struct OpCase {
  std::string name;  // Letters, digits and underscores.
  OpPtr op;
  std::vector<Tensor> inputs;
  bool differentiable = false;

  Signature signature() const;
};

std::vector<OpCase> op_cases();
// Those of op_cases() that are convolutions or pools.
std::vector<OpCase> window_cases();

}  // namespace ortrain::testing
