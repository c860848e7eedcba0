// Which initializers are parameters. ONNX does not say, so it follows from where they are used.
#pragma once

#include "models/lowering/array.h"
#include "models/onnx/wiring.h"

namespace ortrain {

enum class Role { constant, weight, bias, scale, slope, mean, variance, other_parameter };

const char* name_of(Role role);
inline bool is_statistic(Role role) { return role == Role::mean || role == Role::variance; }
// What an initializer would be in that input of the node, by the operator's definition alone.
Role role_of_slot(const OnnxNode& node, size_t slot);

struct TensorRole {
  Role role = Role::constant;
  std::string reason;
  bool frozen = false;
  bool is_setting = false;  // Needed to lower a node, so it cannot be a variable.
  AxisOrder order;          // Of a variable, in graphs.
  std::string group;        // For colocation; empty for its own.
  int64_t fan_in = 1;

  bool is_variable() const { return role != Role::constant; }
  bool is_parameter() const { return is_variable() && !is_statistic(role); }
  bool trains() const { return is_parameter() && !frozen; }
};

// For every floating-point initializer of the graph.
using Roles = std::map<std::string, TensorRole>;

// Only `nodes`, which must be sorted, count as uses.
Roles find_roles(const OnnxGraph& graph, const std::vector<const OnnxNode*>& nodes);
// Throws an Error for a glob that matches nothing.
void apply_globs(Roles& roles, const std::vector<std::string>& freeze, const std::vector<std::string>& unfreeze);

// Whether all elements are equal, as those of fresh biases, scales and statistics are.
bool is_uniform(const OnnxTensor& tensor);

}  // namespace ortrain
