#include "models/onnx/onnx_model.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {
namespace {

template <typename T>
const T& required(const OnnxNode& node, const std::string& attribute) {
  const auto found = node.attributes.find(attribute);
  if (found == node.attributes.end()) fail("its attribute '{}' is missing", attribute);
  const T* value = std::get_if<T>(&found->second);
  if (value == nullptr) fail("its attribute '{}' has the wrong type", attribute);
  return *value;
}

template <typename T>
T optional(const OnnxNode& node, const std::string& attribute, T otherwise) {
  if (!node.has(attribute)) return otherwise;
  return required<T>(node, attribute);
}

}  // namespace

ElementType element_type(int64_t onnx_number) {
  constexpr int64_t kString = 8;
  if ((onnx_number >= 1 && onnx_number <= 13 && onnx_number != kString) || onnx_number == 16) {
    return static_cast<ElementType>(onnx_number);
  }
  fail("ONNX element type {} is not supported: export the model in float32 or float16, without quantisation",
       onnx_number);
}

bool is_floating(ElementType type) { return host_dtype(type) != DType::i64; }

int64_t stored_size(ElementType type) {
  using enum ElementType;
  if (type == uint8 || type == int8 || type == boolean) return 1;
  if (type == uint16 || type == int16 || type == float16 || type == bfloat16) return 2;
  return type == float32 || type == int32 || type == uint32 ? 4 : 8;
}

DType host_dtype(ElementType type) {
  using enum ElementType;
  if (type == float32 || type == float16 || type == bfloat16) return DType::f32;
  return type == float64 ? DType::f64 : DType::i64;
}

OnnxTensor onnx_tensor(Tensor elements, ElementType type) {
  if (elements.dtype() != host_dtype(type)) elements = elements.converted(host_dtype(type));
  Shape shape = elements.shape();
  return {.type = type, .shape = std::move(shape), .elements = std::make_shared<Tensor>(std::move(elements))};
}

bool OnnxNode::is_any_of(std::initializer_list<std::string_view> types) const {
  return std::ranges::find(types, type) != types.end();
}

std::vector<const OnnxGraph*> OnnxNode::subgraphs() const {
  std::vector<const OnnxGraph*> graphs;
  for (const auto& [key, value] : attributes) {
    if (const auto* graph = std::get_if<std::shared_ptr<OnnxGraph>>(&value)) graphs.push_back(graph->get());
  }
  return graphs;
}

int64_t OnnxNode::integer(const std::string& attribute, int64_t otherwise) const {
  return optional(*this, attribute, otherwise);
}

float OnnxNode::real(const std::string& attribute, float otherwise) const {
  return optional(*this, attribute, otherwise);
}

std::string OnnxNode::word(const std::string& attribute, std::string otherwise) const {
  return optional(*this, attribute, std::move(otherwise));
}

std::vector<int64_t> OnnxNode::integers(const std::string& attribute, std::vector<int64_t> otherwise) const {
  return optional(*this, attribute, std::move(otherwise));
}

std::vector<float> OnnxNode::reals(const std::string& attribute) const {
  return optional(*this, attribute, std::vector<float>{});
}

int64_t OnnxNode::integer(const std::string& attribute) const { return required<int64_t>(*this, attribute); }

const OnnxTensor& OnnxNode::tensor(const std::string& attribute) const {
  return required<OnnxTensor>(*this, attribute);
}

const OnnxGraph& OnnxNode::graph(const std::string& attribute) const {
  return *required<std::shared_ptr<OnnxGraph>>(*this, attribute);
}

}  // namespace ortrain
