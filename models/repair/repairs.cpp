#include "models/repair/repairs.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <set>

#include "models/lowering/folding.h"
#include "runtime/error.h"
#include "runtime/random.h"

namespace ortrain {
namespace {

constexpr double kInitialSlope = 0.25;

bool is_variable(const Roles& roles, const std::string& name) {
  const auto found = roles.find(name);
  return found != roles.end() && found->second.is_variable();
}

OnnxTensor copy_of(const OnnxTensor& tensor) {
  OnnxTensor copy = onnx_tensor(*tensor.elements, tensor.type);
  if (tensor.origin == Origin::parameter) copy.origin = Origin::parameter;
  return copy;
}

// Whether it still holds a value that many tensors start with. A single number must be a usual one to count.
bool looks_fresh(const OnnxTensor& tensor) {
  if (tensor.elements->size() != 1) return is_uniform(tensor);
  const double value = tensor.elements->at(0);
  return value == 0 || value == 1 || value == kInitialSlope;
}

// PyTorch's older exporter keeps one of several equal tensors, and makes the others Identity nodes of it.
int64_t untie_aliases(OnnxGraph& graph, const Roles& roles) {
  const Wiring wiring(graph);
  const auto is_alias = [&](const OnnxNode& node) {
    return node.type == "Identity" && node.outputs.size() == 1 && is_variable(roles, node.input(0)) &&
           wiring.readers(node.input(0)).size() > 1;
  };
  // Equal random weights are tied on purpose in a trained model, but in a fresh one they are clones of one layer.
  const bool is_fresh = std::ranges::any_of(graph.nodes, [&](const OnnxNode& node) {
    return is_alias(node) && looks_fresh(graph.initializers.at(node.input(0)));
  });
  if (!is_fresh) return 0;
  for (const OnnxNode& node : graph.nodes) {
    if (is_alias(node)) graph.initializers[node.outputs[0]] = copy_of(graph.initializers.at(node.input(0)));
  }
  return static_cast<int64_t>(std::erase_if(graph.nodes, [&](const OnnxNode& node) {
    return node.type == "Identity" && node.outputs.size() == 1 && graph.initializers.contains(node.outputs[0]);
  }));
}

// A weight of the node that other nodes use too and that no exporter can have merged by accident; or nothing.
std::string shared_weight(const OnnxGraph& graph, const Wiring& wiring, const OnnxNode& node) {
  const auto weight = graph.initializers.find(node.input(1));
  const bool is_shared = role_of_slot(node, 1) == Role::weight && weight != graph.initializers.end() &&
                         wiring.readers(weight->first).size() > 1 && !looks_fresh(weight->second);
  return is_shared ? weight->first : "";
}

// The same for two uses only if they are one layer called twice, as in a Siamese network. That shows in the weight of
// the layer itself, or of the one just before it. Empty for a layer that is called once.
std::string repeated_layer(const OnnxGraph& graph, const Wiring& wiring, const OnnxNode& node, size_t slot) {
  constexpr int kLookBack = 3;
  std::string path = std::to_string(slot);
  const OnnxNode* next = &node;
  for (int step = 0; step < kLookBack && next != nullptr; ++step, next = wiring.producer(next->input(0))) {
    path += " " + next->type;
    if (role_of_slot(*next, 1) != Role::weight) continue;
    const std::string weight = shared_weight(graph, wiring, *next);
    return weight.empty() ? "" : path + " " + weight;
  }
  return "";
}

// The other exporters make every use name the same tensor.
int64_t untie_uses(OnnxGraph& graph, const Roles& roles) {
  const Wiring wiring(graph);
  FreshNames names(graph);
  std::set<std::string> merged;
  for (auto& [name, tensor] : graph.initializers) {
    if (!is_variable(roles, name) && tensor.origin != Origin::buffer) continue;
    if (wiring.readers(name).size() < 2 || !looks_fresh(tensor)) continue;
    const auto is_parameter = [](Wiring::Reader use) { return role_of_slot(*use.node, use.slot) != Role::constant; };
    if (!is_variable(roles, name) && std::ranges::none_of(wiring.readers(name), is_parameter)) continue;
    merged.insert(name);
    // The tag was that of whichever tensor survived.
    if (tensor.origin == Origin::buffer) tensor.origin = Origin::unknown;
  }

  std::set<std::string> claimed;
  std::map<std::pair<std::string, std::string>, std::string> repeated;
  int64_t copies = 0;
  for (OnnxNode& node : graph.nodes) {
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const std::string name = node.inputs[slot];
      if (!merged.contains(name) || !reads_elements(node, slot)) continue;
      const std::pair key{name, repeated_layer(graph, wiring, node, slot)};
      if (!key.second.empty() && repeated.contains(key)) {
        node.inputs[slot] = repeated.at(key);
      } else if (!claimed.insert(name).second) {
        const Role role = role_of_slot(node, slot);
        node.inputs[slot] = names.like(text("{}/{}", node.label(), role == Role::constant ? "operand" : name_of(role)));
        graph.initializers[node.inputs[slot]] = copy_of(graph.initializers.at(name));
        ++copies;
      }
      repeated[key] = node.inputs[slot];
    }
  }
  return copies;
}

bool feeds(const Wiring& wiring, const OnnxNode& node, const std::function<bool(const OnnxNode&)>& is_wanted) {
  return !node.outputs.empty() && std::ranges::any_of(wiring.readers(node.outputs[0]),
                                                      [&](Wiring::Reader reader) { return is_wanted(*reader.node); });
}

// The shape of the bias that the node lacks, if it lacks one.
std::optional<Shape> missing_bias(const OnnxGraph& graph, const Roles& roles, const Wiring& wiring,
                                  const OnnxNode& node) {
  if (!is_variable(roles, node.input(1)) || node.outputs.empty()) return std::nullopt;
  const Shape& weight = graph.initializers.at(node.input(1)).shape;
  const auto adds_variable = [&](const OnnxNode& next) {
    return next.type == "Add" && (is_variable(roles, next.input(0)) || is_variable(roles, next.input(1)));
  };
  if (node.has_input(2) || feeds(wiring, node, adds_variable)) return std::nullopt;
  // What Keras 3 leaves of a BatchNormalization whose offset is zero.
  if (node.type == "Mul" && node.name.find("batchnorm") != std::string::npos) return weight;
  if (weight.size() < 2) return std::nullopt;
  if (node.type == "Conv") return Shape{weight[0]};
  if (node.type == "ConvTranspose") return Shape{element_count({weight[1], node.integer("group", 1)})};
  if (node.type == "Gemm") return Shape{weight[node.integer("transB", 0) != 0 ? 0 : 1]};
  if (node.type == "MatMul") return Shape{weight.back()};
  return std::nullopt;
}

bool changes_resolution(const OnnxNode& node) {
  const auto is_stride = [](int64_t stride) { return stride > 1; };
  return node.is_any_of({"ConvTranspose", "Resize", "Upsample", "DepthToSpace"}) ||
         (node.is_any_of({"Conv", "MaxPool", "AveragePool"}) &&
          std::ranges::any_of(node.integers("strides"), is_stride));
}

// The values that lie between two layers with weights and at which a block ends.
std::set<std::string> block_ends(const OnnxGraph& graph, const Roles& roles) {
  const auto has_weights = [&](const OnnxNode& node) {
    return role_of_slot(node, 1) == Role::weight && is_variable(roles, node.input(1));
  };
  std::set<std::string> after_weights;
  for (const OnnxNode& node : graph.nodes) {
    bool follows = has_weights(node);
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      follows = follows || (reads_elements(node, slot) && after_weights.contains(node.inputs[slot]));
    }
    if (follows) after_weights.insert(node.outputs.begin(), node.outputs.end());
  }
  const Wiring wiring(graph);
  std::set<std::string> before_weights;
  std::set<std::string> ends;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const bool leads_on = !node->outputs.empty() && before_weights.contains(node->outputs[0]);
    if (!leads_on && !has_weights(*node)) continue;
    for (size_t slot = 0; slot < node->inputs.size(); ++slot) {
      if (reads_elements(*node, slot)) before_weights.insert(node->inputs[slot]);
    }
    const OnnxNode* last = wiring.producer(node->input(0));
    if ((changes_resolution(*node) || !leads_on) && after_weights.contains(node->input(0)) && last != nullptr &&
        last->type != "Dropout") {
      ends.insert(node->input(0));
    }
  }
  return ends;
}

// Lets the node's first output, under its old name, come from a new node after it.
OnnxNode& append_after(std::vector<OnnxNode>& nodes, FreshNames& names, const std::string& type, const char* suffix) {
  OnnxNode& before = nodes.back();
  OnnxNode next{
      .type = type, .name = names.like(text("{}/{}", before.label(), suffix)), .outputs = {before.outputs[0]}};
  before.outputs[0] = names.like(text("{}/before_{}", before.outputs[0], suffix));
  next.inputs = {before.outputs[0]};
  return nodes.emplace_back(std::move(next));
}

// By the Box-Muller transform.
double normal(uint64_t key, uint64_t counter) {
  const double radius = std::sqrt(-2 * std::log(1.0 - uniform(key, 2 * counter)));
  return radius * std::cos(2 * std::numbers::pi * uniform(key, 2 * counter + 1));
}

double initial_value(const TensorRole& role, uint64_t key, int64_t index) {
  switch (role.role) {
    case Role::weight:
      return normal(key, index) * std::sqrt(2 / static_cast<double>(role.fan_in));
    case Role::other_parameter:
      return normal(key, index) * 0.02;
    case Role::slope:
      return kInitialSlope;
    case Role::scale:
    case Role::variance:
      return 1;
    default:
      return 0;
  }
}

}  // namespace

int64_t untie_tensors(OnnxGraph& graph, const Roles& roles) {
  const int64_t aliases = untie_aliases(graph, roles);
  return aliases + untie_uses(graph, roles);
}

int64_t restore_biases(OnnxGraph& graph, const Roles& roles) {
  const Wiring wiring(graph);
  FreshNames names(graph);
  std::vector<OnnxNode> nodes;
  std::map<std::string, std::string> biases;  // By weight, since layers that share one share their bias.
  int64_t restored = 0;
  for (const OnnxNode& node : graph.nodes) {
    nodes.push_back(node);
    const std::optional<Shape> shape = missing_bias(graph, roles, wiring, node);
    if (!shape) continue;
    std::string& bias = biases[node.input(1)];
    if (bias.empty()) bias = names.like(node.label() + "/bias");
    graph.initializers[bias] =
        onnx_tensor(folded_tensor(*shape, DType::f32), graph.initializers.at(node.input(1)).type);
    if (node.is_any_of({"Mul", "MatMul"})) {
      append_after(nodes, names, "Add", "add_bias").inputs.push_back(bias);
    } else {
      nodes.back().inputs = {node.input(0), node.input(1), bias};
    }
    ++restored;
  }
  graph.nodes = std::move(nodes);
  return restored;
}

int64_t count_missing_biases(const OnnxGraph& graph) {
  const Wiring wiring(graph);
  const auto shifts = [](const OnnxNode& next) { return role_of_slot(next, 1) == Role::scale || next.type == "Add"; };
  return std::ranges::count_if(graph.nodes, [&](const OnnxNode& node) {
    return node.is_any_of({"Conv", "ConvTranspose"}) && !node.has_input(2) && !feeds(wiring, node, shifts);
  });
}

int64_t insert_dropout(OnnxModel& model, const Roles& roles, float rate) {
  OnnxGraph& graph = model.graph;
  const std::set<std::string> ends = block_ends(graph, roles);
  FreshNames names(graph);
  const std::string rate_name = names.like("dropout_rate");
  const bool rate_is_input = model.opset >= 12;
  std::vector<OnnxNode> nodes;
  for (const OnnxNode& node : graph.nodes) {
    nodes.push_back(node);
    if (node.outputs.empty() || !ends.contains(node.outputs[0])) continue;
    OnnxNode& dropout = append_after(nodes, names, "Dropout", "dropout");
    if (rate_is_input) {
      dropout.inputs.push_back(rate_name);
      graph.initializers[rate_name] = onnx_tensor(Tensor::filled({}, rate));
    } else {
      dropout.attributes["ratio"] = rate;
    }
  }
  const int64_t added = std::ssize(nodes) - std::ssize(graph.nodes);
  graph.nodes = std::move(nodes);
  return added;
}

void set_batch_norm_momentum(OnnxGraph& graph, float momentum) {
  for (OnnxNode& node : graph.nodes) {
    if (node.type == "BatchNormalization") node.attributes["momentum"] = momentum;
  }
}

void set_for_inference(OnnxGraph& graph) {
  for (OnnxNode& node : graph.nodes) {
    if (node.type == "Dropout" && node.inputs.size() > 2) node.inputs.resize(node.has_input(1) ? 2 : 1);
    if (node.type == "BatchNormalization") {
      node.attributes.erase("training_mode");
      node.outputs.resize(1);
    }
  }
}

void reinitialize(OnnxGraph& graph, const Roles& roles, uint64_t seed) {
  uint64_t number = 0;
  for (const auto& [name, role] : roles) {
    const uint64_t key = subkey(seed, number++);
    if (!role.is_variable() || role.frozen) continue;
    Tensor& elements = *graph.initializers.at(name).elements;
    for (int64_t i = 0; i < elements.size(); ++i) elements.set(i, initial_value(role, key, i));
  }
}

}  // namespace ortrain
