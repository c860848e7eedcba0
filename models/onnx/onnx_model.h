// An ONNX model as plain values, so that only reading and writing need Protocol Buffers.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "runtime/tensor.h"

namespace ortrain {

// Numbered as in ONNX.
enum class ElementType {
  float32 = 1,
  uint8 = 2,
  int8 = 3,
  uint16 = 4,
  int16 = 5,
  int32 = 6,
  int64 = 7,
  boolean = 9,
  float16 = 10,
  float64 = 11,
  uint32 = 12,
  uint64 = 13,
  bfloat16 = 16,
};

// Throws an Error for strings, complex numbers and the types of quantised models.
ElementType element_type(int64_t onnx_number);
bool is_floating(ElementType type);
int64_t stored_size(ElementType type);
// How we hold such elements on the host: f32, f64 or i64.
DType host_dtype(ElementType type);

// What PyTorch's dynamo exporter says that an initializer was.
enum class Origin { unknown, parameter, buffer };

struct OnnxTensor {
  ElementType type = ElementType::float32;
  Shape shape;
  std::shared_ptr<Tensor> elements;  // Of host_dtype(type). Null once a variable has been handed out.
  Origin origin = Origin::unknown;
};

OnnxTensor onnx_tensor(Tensor elements, ElementType type = ElementType::float32);

struct OnnxGraph;

using Attribute = std::variant<int64_t, float, std::string, std::vector<int64_t>, std::vector<float>, OnnxTensor,
                               std::shared_ptr<OnnxGraph>>;

// Members called `remainder` hold, serialised, the fields that we have no use for and write back as they came.
struct OnnxNode {
  std::string type;
  std::string name;
  std::vector<std::string> inputs;  // An empty name stands for an input that is left out.
  std::vector<std::string> outputs;
  std::map<std::string, Attribute> attributes;
  std::string domain;
  std::string remainder;

  // What to call the node in messages, since names are optional.
  const std::string& label() const { return name.empty() && !outputs.empty() ? outputs.front() : name; }
  bool has_input(size_t slot) const { return slot < inputs.size() && !inputs[slot].empty(); }
  // Empty if it is left out.
  std::string input(size_t slot) const { return slot < inputs.size() ? inputs[slot] : ""; }
  bool has(const std::string& attribute) const { return attributes.contains(attribute); }
  bool is_any_of(std::initializer_list<std::string_view> types) const;
  std::vector<const OnnxGraph*> subgraphs() const;

  // These throw an Error if the attribute has another type.
  int64_t integer(const std::string& attribute, int64_t otherwise) const;
  float real(const std::string& attribute, float otherwise) const;
  std::string word(const std::string& attribute, std::string otherwise) const;
  std::vector<int64_t> integers(const std::string& attribute, std::vector<int64_t> otherwise = {}) const;
  std::vector<float> reals(const std::string& attribute) const;
  // And these if it is missing.
  int64_t integer(const std::string& attribute) const;
  const OnnxTensor& tensor(const std::string& attribute) const;
  const OnnxGraph& graph(const std::string& attribute) const;
};

struct OnnxPort {
  std::string name;
  ElementType type = ElementType::float32;
  bool has_shape = false;
  Shape shape;                       // Negative where it is free.
  std::vector<std::string> symbols;  // The names of the free extents. Only for writing a new model.
};

struct OnnxGraph {
  std::vector<OnnxNode> nodes;
  std::map<std::string, OnnxTensor> initializers;
  std::vector<OnnxPort> inputs;  // Without those that have an initializer.
  std::vector<OnnxPort> outputs;
  std::string remainder;  // Includes the ports, unless the graph is new.
};

struct OnnxModel {
  OnnxGraph graph;
  int64_t opset = 0;
  std::string producer;
  std::string producer_version;
  std::map<std::string, std::string> metadata;
  std::string remainder;  // Includes the opset and the producer, unless the model is new.
};

}  // namespace ortrain
