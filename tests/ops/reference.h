// What each primitive means, written as plainly as possible: whole tensors, element by element, in double.
#pragma once

#include "runtime/graph.h"

namespace ortrain::testing {

double combined(Combiner kind, double a, double b);

std::vector<Tensor> evaluate_reference(const Op& op, const std::vector<Tensor>& inputs);

// Every value of a graph, by its id. `given` has the inputs and variables.
std::vector<Tensor> evaluate_reference(const Graph& graph, const NamedTensors& given);

}  // namespace ortrain::testing
