#include "models/repair/dialects.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {
namespace {

OnnxNode activation_of(const OnnxNode& fused, OnnxModel& model, FreshNames& names, const std::string& input) {
  OnnxNode node{.type = fused.word("activation", "Identity"),
                .name = names.like(fused.label() + "/activation"),
                .inputs = {input},
                .outputs = fused.outputs};
  const std::vector<float> numbers = fused.reals("activation_params");
  const bool clips = node.type == "Clip";
  for (size_t i = 0; i < std::min<size_t>(numbers.size(), 2); ++i) {
    if (clips && model.opset >= 11) {
      node.inputs.push_back(names.like(node.name + "/bound"));
      model.graph.initializers[node.inputs.back()] = onnx_tensor(Tensor::filled({}, numbers[i]));
    } else if (clips) {
      node.attributes[i == 0 ? "min" : "max"] = numbers[i];
    } else {
      node.attributes[i == 0 ? "alpha" : "beta"] = numbers[i];
    }
  }
  for (const std::string name : {"alpha", "beta", "gamma"}) {
    if (fused.has("activation_" + name)) node.attributes[name] = fused.real("activation_" + name, 0);
  }
  return node;
}

bool holds_floats(const OnnxNode& node) {
  return node.type == "Constant" && node.outputs.size() == 1 && node.has("value") &&
         is_floating(node.tensor("value").type);
}

}  // namespace

void take_fused_nodes_apart(OnnxModel& model) {
  FreshNames names(model.graph);
  std::vector<OnnxNode> nodes;
  for (OnnxNode& fused : model.graph.nodes) {
    if (fused.domain != "com.microsoft" || !fused.is_any_of({"FusedConv", "FusedGemm"})) {
      nodes.push_back(std::move(fused));
      continue;
    }
    std::string result = names.like(fused.label() + "/product");
    OnnxNode product{.type = fused.type == "FusedConv" ? "Conv" : "Gemm",
                     .name = fused.name,
                     .inputs = fused.inputs,
                     .outputs = {result},
                     .attributes = fused.attributes};
    product.inputs.resize(fused.has_input(2) ? 3 : 2);
    std::erase_if(product.attributes, [](const auto& entry) { return entry.first.starts_with("activation"); });
    nodes.push_back(std::move(product));
    if (fused.has_input(3)) {
      const std::string sum = names.like(fused.label() + "/sum");
      nodes.push_back({.type = "Add", .inputs = {result, fused.input(3)}, .outputs = {sum}});
      result = sum;
    }
    nodes.push_back(activation_of(fused, model, names, result));
  }
  model.graph.nodes = std::move(nodes);
}

int64_t count_constant_weights(const OnnxGraph& graph) {
  const Wiring wiring(graph);
  return std::ranges::count_if(graph.nodes, [&](const OnnxNode& node) {
    const OnnxNode* weight = wiring.producer(node.input(1));
    return role_of_slot(node, 1) == Role::weight && weight != nullptr && holds_floats(*weight);
  });
}

void make_constants_initializers(OnnxGraph& graph) {
  for (const OnnxNode& node : graph.nodes) {
    if (holds_floats(node)) graph.initializers[node.outputs.front()] = node.tensor("value");
  }
  std::erase_if(graph.nodes, holds_floats);
}

}  // namespace ortrain
