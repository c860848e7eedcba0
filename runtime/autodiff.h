// Reverse-mode differentiation, from graph to graph.
#pragma once

#include <vector>

#include "runtime/graph.h"

namespace ortrain {

// What an op sees of the node that it is asked to differentiate.
class GradientBuilder {
 public:
  GradientBuilder(Graph& graph, Node node, std::vector<ValueId> output_gradients, std::vector<bool> wanted);

  Graph& graph() { return graph_; }
  int input_count() const { return static_cast<int>(node_.inputs.size()); }
  ValueId input(int index) const { return node_.inputs[index]; }
  ValueId output(int index = 0) const { return node_.outputs[index]; }
  // kNoValue for an output that the loss does not depend on.
  ValueId gradient(int output = 0) const { return output_gradients_[output]; }
  bool wants(int input) const { return wanted_[input]; }
  // The gradient must have the input's shape.
  void give(int input, ValueId gradient);

  const std::vector<ValueId>& input_gradients() const { return input_gradients_; }

 private:
  Graph& graph_;
  Node node_;
  std::vector<ValueId> output_gradients_;
  std::vector<bool> wanted_;
  std::vector<ValueId> input_gradients_;
};

// Adds the sum of two values to a graph. The walk is handed this because runtime/ knows no ops.
using Adder = ValueId (*)(Graph&, ValueId, ValueId);

// Appends the backward pass that starts with `seed` as the gradient of `result`, and gives the gradient of each of
// `sources`: kNoValue where the result does not depend on it.
std::vector<ValueId> reverse_walk(Graph& graph, ValueId result, ValueId seed, const std::vector<ValueId>& sources,
                                  Adder add);

}  // namespace ortrain
