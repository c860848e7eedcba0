// Which nodes of an ONNX graph feed which.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "models/onnx/onnx_model.h"

namespace ortrain {

// Puts producers before their readers, moving as little as it can.
// Throws an Error if there is a cycle, or a value is defined twice or never.
void sort_nodes(OnnxGraph& graph);

// The nodes of a sorted graph that the named values depend on, in order.
std::vector<const OnnxNode*> nodes_needed_for(const OnnxGraph& graph, const std::vector<std::string>& values);
// The same nodes, each preceded by those of its subgraphs.
std::vector<const OnnxNode*> with_nested_nodes(const std::vector<const OnnxNode*>& nodes);

// Whether the node takes elements from the input, and not just its shape or type.
bool reads_elements(const OnnxNode& node, size_t slot);

// Valid until nodes are added to the graph or removed from it.
class Wiring {
 public:
  struct Reader {
    const OnnxNode* node = nullptr;
    size_t slot = 0;
  };

  explicit Wiring(const OnnxGraph& graph);

  // Null for an input or initializer.
  const OnnxNode* producer(const std::string& value) const;
  // Those that read its elements.
  const std::vector<Reader>& readers(const std::string& value) const;

 private:
  std::unordered_map<std::string, const OnnxNode*> producers_;
  std::unordered_map<std::string, std::vector<Reader>> readers_;
  std::vector<Reader> nobody_;
};

// Hands out names that no value or node of a graph has.
class FreshNames {
 public:
  explicit FreshNames(const OnnxGraph& graph);
  std::string like(const std::string& wish);

 private:
  std::unordered_set<std::string> taken_;
};

}  // namespace ortrain
