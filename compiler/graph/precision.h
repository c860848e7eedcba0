// Mixed precision, as a choice of types for a graph's values.
#pragma once

#include "runtime/backend.h"
#include "runtime/graph.h"

namespace ortrain {

// For bf16 and fp16: stores the activations that lie between products, and their gradients, in that type, and gives
// each convolution a cast of its weight. Inputs, outputs, variables, statistics, all that follows the last product
// and all that is summed across devices keep their types. Kernels take any mix, so nothing else is cast; but the types
// of values no longer follow from Op::infer(). Other precisions leave the graph as it is.
Graph narrow_activations(Graph graph, Precision precision);

}  // namespace ortrain
