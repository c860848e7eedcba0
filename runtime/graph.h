// A computation on whole tensors, with no devices in it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/op.h"

namespace ortrain {

using ValueId = int;
inline constexpr ValueId kNoValue = -1;

enum class ValueKind {
  input,     // Fed anew at every run.
  variable,  // Kept between runs under its name: weights, moving statistics, optimiser state.
  constant,
  computed,
};

struct Value {
  TensorType type;
  ValueKind kind = ValueKind::computed;
  std::string name;
  // Of a variable: its colocation group, which is the name of the weight that it belongs to.
  std::string group;
  std::shared_ptr<const Tensor> constant;
  // Of an input: the axes along which devices may share it out.
  int batch_axis = kNoAxis;
  int row_axis = kNoAxis;
};

enum class Phase { forward, backward, update };

struct Node {
  OpPtr op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::string layer;  // The user's name for it. Backward nodes keep the forward node's.
  Phase phase = Phase::forward;

  template <typename T>
  const T* as() const {
    return dynamic_cast<const T*>(op.get());
  }
};

struct Output {
  std::string name;
  ValueId value = kNoValue;
};

// At the end of a run the variable holds the computed value.
struct Assignment {
  ValueId variable = kNoValue;
  ValueId value = kNoValue;
};

// Nodes stand in the order in which they run. Passes keep value ids stable, so unused values may remain.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<Output> outputs;
  std::vector<Assignment> assignments;

  // What add() gives to new nodes.
  std::string layer;
  Phase phase = Phase::forward;

  ValueId add_input(std::string name, TensorType type, int batch_axis = kNoAxis, int row_axis = kNoAxis);
  // The group defaults to the variable's own name.
  ValueId add_variable(std::string name, TensorType type, std::string group = "");
  ValueId add_constant(Tensor tensor);
  // An Error from the op is passed on with the layer's name in front.
  std::vector<ValueId> add_node(OpPtr op, std::vector<ValueId> inputs);

  // Adds a node and gives its first output.
  template <typename T>
  ValueId add(T op, std::vector<ValueId> inputs) {
    return add_node(std::make_shared<const T>(std::move(op)), std::move(inputs)).front();
  }

  // By value, since adding to the graph moves its values.
  Shape shape(ValueId value) const { return values[value].type.shape; }
  DType dtype(ValueId value) const { return values[value].type.dtype; }
  int64_t bytes(ValueId value) const { return values[value].type.bytes(); }
  Signature signature(const Node& node) const;
};

// Who makes and who reads each value, as indices of nodes.
struct Uses {
  explicit Uses(const Graph& graph);

  std::vector<int> producer;                // -1 for inputs, variables and constants.
  std::vector<std::vector<int>> consumers;  // Ascending, each node once.
  std::vector<bool> escapes;                // An output of the graph, or assigned to a variable.
};

// Drops the nodes that no output or assignment depends on.
void remove_dead_nodes(Graph& graph);

std::string to_string(const Graph& graph);
std::string to_dot(const Graph& graph);
// In quotes, with whatever Graphviz would take for syntax escaped.
std::string dot_string(const std::string& words);

}  // namespace ortrain
